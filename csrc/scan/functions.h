// Elementary functions over their whole range, to a few units in the last place.
#pragma once

#include <limits>

#include "core/activations.h"

namespace padless::scan {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

PADLESS_INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }

// A NaN on either side wins.
PADLESS_INLINE Floats maximum(Floats a, Floats b) { return ((a > b) | (a != a)) ? a : b; }

// log(2) is taken in two parts, so that the remainder is accurate without a fused multiply-add. 2^n
// is applied in two halves, as it alone would overflow a little before the result does.
PADLESS_INLINE Floats exponential(Floats x) {
  constexpr float kRound = 0x1.8p23f;
  x = clamp(x, -104, 89);
  const Floats shifted = x * 1.44269504f + kRound, whole = shifted - kRound;
  const Floats r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
  const Floats series = (((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
  const Words n = (Words)shifted - std::bit_cast<uint32_t>(kRound);
  const Words half = (Words)((Vec<int32_t>)n >> 1);
  return (series * (r * r) + r + 1) * (Floats)((half + 127) << 23) *
         (Floats)((n - half + 127) << 23);
}

PADLESS_INLINE Floats exponential_less_one(Floats x) {
  const Exponential e(clamp(x, -1, 1));
  return absolute(x) > 1 ? exponential(x) - 1 : e.scale * e.rest + (e.scale - 1);
}

// x = m * 2^n with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)).
PADLESS_INLINE Floats logarithm(Floats x) {
  const auto n = (Vec<int32_t>)((Words)x - 0x3f3504f3u) >> 23;
  const Floats m = (Floats)((Words)x - ((Words)n << 23));
  const Floats s = (m - 1) / (m + 1), z = s * s;
  const Floats series = (((z * (2.f / 9) + 2.f / 7) * z + 2.f / 5) * z + 2.f / 3) * z + 2;
  const Floats usual = __builtin_convertvector(n, Floats) * 0.693147181f + s * series;
  const Floats unusual = x == 0  ? splat(-kInfinity)
                         : x < 0 ? splat(std::numeric_limits<float>::quiet_NaN())
                                 : x;
  return ((x > 0) & (x < kInfinity)) ? usual : unusual;
}

// The ratio undoes the rounding of 1 + x.
PADLESS_INLINE Floats logarithm_of_one_plus(Floats x) {
  const Floats sum = 1 + x;
  return ((sum == 1) | (x == kInfinity)) ? x : logarithm(sum) * (x / (sum - 1));
}

// Taylor's series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
PADLESS_INLINE Floats error_function(Floats x) {
  const Floats z = x * x, t = 1 / (1 + 0.3275911f * absolute(x));
  const Floats near =
      ((((z * (-1.f / 1320) + 1.f / 216) * z - 1.f / 42) * z + 1.f / 10) * z - 1.f / 3) * z + 1;
  const Floats tail =
      (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t +
      0.254829592f;
  const Floats far = 1 - tail * t * exp_nonpositive(-z);
  return z < 0.25f ? near * x * 1.12837917f : x < 0 ? -far : far;
}

}  // namespace padless::scan
