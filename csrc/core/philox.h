// Philox4x32-10 (Salmon et al., 2011), the generator behind Triton's `randint4x`.
//
// Each 128 bits of a vector hold one whole counter. That takes four instructions a round, and
// leaves the output in counter order with no transpose.
#pragma once

#include <utility>

#include "core/simd.h"

namespace padless {

class Philox {
 public:
  static constexpr int kCounters = kVectorBytes / 16;  // in one vector

  explicit Philox(uint64_t seed) {
    uint32_t low = seed, high = seed >> 32;
    for (Pairs& key : keys_) {
      key = repeat(low, high);
      low += 0x9E3779B9;
      high += 0xBB67AE85;
    }
  }

  // The random words of N * kCounters counters, from `first` on. A round waits for a multiply, so
  // N independent vectors are needed to keep the core busy.
  template <int N>
  PADLESS_INLINE void draw(uint64_t first, Words (&out)[N]) const {
    Pairs state[N], ramp{};
    for (int i = 0; i < kCounters; ++i) ramp[2 * i] = i;
    Pairs start = ramp + (splat(first) & repeat(~uint64_t{0}, 0));
    for (int n = 0; n < N; ++n) state[n] = start + repeat(n * kCounters, 0);
    for (const Pairs& key : keys_) {
      PADLESS_UNROLL for (Pairs& s : state) {
        Pairs products = multiply_low_words(s, repeat(0xD2511F53, 0xCD9E8D57));
        s = reverse_words(products, std::make_index_sequence<4 * kCounters>{}) ^ (s >> 32) ^ key;
      }
    }
    for (int n = 0; n < N; ++n) out[n] = (Words)state[n];
  }

 private:
  using Pairs = Vec<uint64_t>;

  static PADLESS_INLINE Pairs repeat(uint64_t even, uint64_t odd) {
    Pairs v{};
    for (int i = 0; i < 2 * kCounters; ++i) v[i] = i % 2 ? odd : even;
    return v;
  }

  static PADLESS_INLINE Pairs multiply_low_words(Pairs a, Pairs b) {
#if defined(__AVX512F__)
    return (Pairs)_mm512_maskz_mul_epu32(0xff, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Pairs)_mm256_mul_epu32((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
    return (Pairs)_mm_mul_epu32((__m128i)a, (__m128i)b);
#else
    using Low = Vec<uint32_t, 2>;
    return __builtin_convertvector(__builtin_convertvector(a, Low), Pairs) *
           __builtin_convertvector(__builtin_convertvector(b, Low), Pairs);
#endif
  }

  template <size_t... I>
  static PADLESS_INLINE Pairs reverse_words(Pairs v, std::index_sequence<I...>) {
    return (Pairs)shuffle<(I ^ 3)...>((Words)v, (Words)v);
  }

  Pairs keys_[10];
};

}  // namespace padless
