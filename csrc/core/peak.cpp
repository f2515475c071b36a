// The benchmark's yardstick: multiply-adds as fast as this build can issue them.
#include "core/array.h"
#include "core/parallel.h"

namespace padless {
namespace {

constexpr int kChains = 12;  // enough independent sums to hide the latency

// Returns how many floating-point operations it did.
double spin_multiply_adds(int64_t rounds, int threads) {
  std::atomic<int> ran = 0;
  parallel(threads, [&](int, int) {
    volatile float opaque = 0.5f;
    const Floats factor = splat<float>(opaque);
    Floats sums[kChains];
    PADLESS_UNROLL for (Floats& sum : sums) sum = splat<float>(opaque);
    for (int64_t round = 0; round < rounds; ++round) {
      PADLESS_UNROLL for (Floats& sum : sums) sum = sum * factor + factor;
    }
    Floats total = {};
    PADLESS_UNROLL for (Floats sum : sums) total += sum;
    PADLESS_UNROLL for (int lane = 0; lane < kLanes<float>; ++lane) opaque = total[lane];
    ++ran;
  });
  return 2.0 * kLanes<float> * kChains * rounds * ran;
}

}  // namespace

void bind_peak(nb::module_& m) { def_kernel(m, "spin_multiply_adds", spin_multiply_adds); }

}  // namespace padless
