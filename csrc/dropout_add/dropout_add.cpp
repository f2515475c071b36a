// out[i] = x[i] * scale + y[i] where element i is kept, and y[i] where it is dropped.
//
//   x, y, out  [n]   one floating-point type; without y, zeros stand in
//
// Element i is kept if the i-th 16 bits of the Philox stream of `seed` reach `cutoff`, so the mask
// does not depend on the thread count or the instruction set. The cost is the random numbers.
#include "core/array.h"
#include "core/parallel.h"
#include "core/philox.h"
#include "core/scratch.h"

namespace padless {
namespace {

constexpr int kStreams = kVectorBytes == 64 ? 8 : 6;  // as many as stay in registers
constexpr int64_t kBlock = kStreams * kVectorBytes / sizeof(uint16_t);
constexpr int64_t kGrain = 16384;  // elements that make a second thread worth waking

// One vector's worth of draws, in lanes as wide as T's.
template <class T>
PADLESS_INLINE auto load_draws(const uint16_t* draws) {
  auto narrow = load_lanes<Vec<uint16_t, kLanes<T>>>(draws, kLanes<T>);
  if constexpr (std::is_same_v<T, double>) {
    return __builtin_convertvector(narrow, Vec<int64_t>);
  } else {
    return (Vec<int32_t>)extend(narrow);
  }
}

template <class T>
void run(const T* x, const T* y, T* out, int64_t n, uint64_t seed, int cutoff, Wide<T> scale,
         int threads) {
  prefer_huge_pages(out, n * sizeof(T));
  parallel_for(ceil_div(n, kBlock), kGrain / kBlock, threads, [=](int64_t first, int64_t last) {
    const Philox philox(seed);
    for (int64_t begin = first * kBlock; begin < last * kBlock; begin += kBlock) {
      Words words[kStreams];
      philox.draw(begin / 8, words);
      const auto* draws = reinterpret_cast<const uint16_t*>(words);
      for_vectors<T>(begin, std::min(begin + kBlock, n), [=](int64_t i, auto lanes) {
        auto base = y ? load(y + i, lanes) : Vec<Wide<T>>{};
        auto kept = load(x + i, lanes) * scale + base;
        store(out + i, load_draws<T>(draws + (i - begin)) >= cutoff ? kept : base, lanes);
      });
    }
  });
}

void dropout_add(Array x, Array y, Array out, int64_t seed, int cutoff, double scale, int threads) {
  with_float_type(x, [&]<class T>(T) {
    int64_t n = x.numel();
    run(x.data<T>("x", {n}), y.optional<T>("y", {n}), out.data<T>("out", {n}), n, seed, cutoff,
        Wide<T>(scale), threads);
  });
}

}  // namespace

void bind_dropout_add(nb::module_& m) { def_kernel(m, "dropout_add", dropout_add); }

}  // namespace padless
