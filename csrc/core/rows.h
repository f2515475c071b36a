// Loops over the rows of a table, shared by lookups, their gradients and the optimizers.
#pragma once

#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "core/scratch.h"
#include "core/simd.h"

namespace padless {

constexpr int kRowsAhead = 16;  // enough misses in flight to cover the latency of memory

// Reaching a row costs about as much as reading this many elements of it.
constexpr int64_t row_cost(int64_t width) { return width + 32; }

template <class T>
PADLESS_INLINE void prefetch_row(const T* row, int64_t width) {
  prefetch(row, std::min<int64_t>(width, 1024 / sizeof(T)));  // the hardware follows longer ones
  __builtin_prefetch(row + (width - (width > 0)));
}

// The sum of a vector's lanes, added in halves.
template <class V>
PADLESS_INLINE auto sum_lanes(V v) {
  constexpr int kHalf = sizeof v / sizeof v[0] / 2;
  if constexpr (kHalf == 1) {
    return v[0] + v[1];
  } else {
    Vec<std::remove_reference_t<decltype(v[0])>, kHalf> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes(halves[0] + halves[1]);
  }
}

template <class T, class U>
PADLESS_INLINE Wide<T> dot(const T* a, const U* b, int64_t n) {
  Vec<Wide<T>> sum{};
  for_vectors<T>(0, n,
                 [&](int64_t i, auto lanes) { sum += load(a + i, lanes) * load(b + i, lanes); });
  return sum_lanes(sum);
}

template <class T, class U>
PADLESS_INLINE void copy_row(T* to, const U* from, int64_t n, Wide<T> scale = 1) {
  for_vectors<T>(
      0, n, [=](int64_t i, auto lanes) { store(to + i, load(from + i, lanes) * scale, lanes); });
}

template <class T>
PADLESS_INLINE void fill_row(T* to, Wide<T> value, int64_t n) {
  for_vectors<T>(0, n, [=](int64_t i, auto lanes) { store(to + i, splat(value), lanes); });
}

// For working memory, whose length is whole vectors.
template <class W>
PADLESS_INLINE void add_row(W* to, const W* from, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes<W>) store(to + i, load(to + i) + load(from + i));
}

// Ranges of several jobs, of about equal cost, that threads take in turn.
class Tasks {
 public:
  // The threads that `work`, in elements, is worth waking.
  static int threads_for(int64_t work, int threads) {
    return std::clamp<int64_t>(work / 65536, 1, threads);
  }

  Tasks(int64_t work, int threads)
      : threads_(threads_for(work, threads)), share_(work / (threads_ == 1 ? 1 : 16 * threads_)) {}

  // Adds the items [0, n) of a job. cost_before(i) is the cost of those before i.
  template <class Cost>
  void add(size_t job, int64_t n, Cost cost_before) {
    for (int64_t first = 0; first < n;) {
      int64_t low = first + 1, high = n, limit = cost_before(first) + share_;
      while (low < high) {
        int64_t middle = (low + high) / 2;
        cost_before(middle) < limit ? low = middle + 1 : high = middle;
      }
      tasks_.push_back({job, first, low});
      first = low;
    }
  }

  // Calls body(thread, job, first, last) for each range.
  template <class Body>
  void run(Body body) const {
    // Each thread starts on its own part, whose rows its cache may hold from the last call.
    std::vector<Counter> taken(threads_);
    parallel(threads_, [&](int thread, int) {
      for (int turn = 0; turn < threads_; ++turn) {
        const size_t part = (thread + turn) % threads_, end = tasks_.size() * (part + 1) / threads_;
        for (size_t i; (i = tasks_.size() * part / threads_ + taken[part].count++) < end;) {
          body(thread, tasks_[i].job, tasks_[i].first, tasks_[i].last);
        }
      }
    });
  }

 private:
  struct Task {
    size_t job;
    int64_t first, last;
  };
  struct alignas(kCacheLine) Counter {
    std::atomic<size_t> count = 0;
  };
  int threads_;
  int64_t share_;
  std::vector<Task> tasks_;
};

// Working memory: for each thread, two buffers of whole vectors.
template <class W>
class Buffers {
 public:
  Buffers(int64_t length, int threads)
      : length_(round_up(length, kCacheLine)), memory_(2 * threads * length_ * sizeof(W)) {}

  W* get(int thread, int which) const { return memory_.as<W>() + (2 * thread + which) * length_; }

 private:
  int64_t length_;
  Scratch memory_;
};

}  // namespace padless
