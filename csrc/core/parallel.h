// Threads. They come from OpenMP, whose pool is torch's own when torch was imported first.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "core/simd.h"

namespace padless {

// Calls body(thread, count) on up to `threads` threads at once. The body must not throw.
template <class Body>
void parallel(int64_t threads, Body body) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    body(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  (void)threads;
  body(0, 1);
}

// Calls body(begin, end) on equal shares of [0, n), with no more threads than get `grain` each.
template <class Body>
void parallel_for(int64_t n, int64_t grain, int threads, Body body) {
  parallel(std::min<int64_t>(threads, n / grain),
           [&](int thread, int count) { body(n * thread / count, n * (thread + 1) / count); });
}

// A meeting point for some of a parallel region's threads, far cheaper than OpenMP's.
class alignas(kCacheLine) Barrier {
 public:
  void wait(int members) {
    if (members == 1) return;
    uint64_t ticket = arrivals_.fetch_add(1, std::memory_order_acq_rel);
    uint64_t everyone = (ticket / members + 1) * members;
    for (int spins = 0; arrivals_.load(std::memory_order_acquire) < everyone;) {
      if (spins < 1000) {
        ++spins;
#ifdef __SSE2__
        _mm_pause();
#endif
      } else {
        std::this_thread::yield();  // whoever is late may need this core
      }
    }
  }

 private:
  std::atomic<uint64_t> arrivals_ = 0;
};

}  // namespace padless
