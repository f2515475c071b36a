// Sigmoid and tanh to a few units in the last place. NaN stays NaN, and infinities saturate.
#pragma once

#include "core/simd.h"

namespace padless {

// These are written so that a NaN in `x` passes through.
PADLESS_INLINE Floats at_least(Floats x, float low) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, splat(low), x);
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(low), x);
#else
  return low > x ? splat(low) : x;
#endif
}

PADLESS_INLINE Floats clamp(Floats x, float low, float high) {
  x = at_least(x, low);
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, splat(high), x);
#elif defined(__AVX2__)
  return _mm256_min_ps(splat(high), x);
#else
  return high < x ? splat(high) : x;
#endif
}

// exp(x) = scale * (1 + rest), where scale is a power of two. For x in [-87, 88].
struct Exponential {
  Floats scale, rest;

  PADLESS_INLINE explicit Exponential(Floats x) {
    // Adding 1.5 * 2^23 rounds to an integer in the low bits, and 127 is the exponent's bias.
    constexpr float kRound = 0x1.8p23f + 127;
    Floats shifted = x * 1.44269504f + kRound;
    Floats r = x - (shifted - kRound) * 0.693147181f;
    Floats series = (((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
    scale = (Floats)((Words)shifted << 23);
    rest = series * (r * r) + r;
  }
};

// exp(x) for a softmax, whose x is at most 0. From -88 down the scale, and so the result, is 0.
PADLESS_INLINE Floats exp_nonpositive(Floats x) {
  const Exponential e(at_least(x, -88));
  return e.scale * e.rest + e.scale;
}

PADLESS_INLINE Floats sigmoid(Floats x) {
  Exponential e(clamp(-x, -87, 88));
  return 1 / (e.scale * e.rest + (e.scale + 1));
}

// Through exp(2x) - 1, which keeps its relative accuracy near zero.
PADLESS_INLINE Floats tanh(Floats x) {
  Exponential e(clamp(x + x, -20, 20));
  Floats less_one = e.scale * e.rest + (e.scale - 1);
  return less_one / (less_one + 2);
}

// While it lives, this thread treats denormals as zero. Gradients decay into them over a long
// sequence, and many CPUs take a hundred cycles over each.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlush); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__SSE2__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t flags) { _mm_setcsr(flags); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t read() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t saved_;
};

}  // namespace padless
