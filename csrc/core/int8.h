// Products of int8 weights with float32 rows that are quantized at run time.
//
// A weight is any int8. x86 multiplies unsigned bytes by signed ones, so weights are given plus
// 128, and a row's `start` takes that off again. AVX2 adds each two neighbouring products in 16
// bits, and saturates. `quantize_row` therefore keeps each activation, and also the sum of each
// pair, within 128. That costs half a bit, where halving the range would cost a whole one. Every
// instruction set then gives the same integers.
//
//   row . weights = row.scale * the weights' scale * int32_t(row.start + the sum of Dot::add)
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <utility>

#include "core/gemm.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace padless::int8 {

// No sum of this many products overflows.
constexpr int64_t kMostDepth = 1 << 17;

// From int8 weights, four in a lane, to those plus 128, and back.
PADLESS_INLINE Words flip_offset(Words weights) { return weights ^ 0x80808080u; }

// `add` gives `sums` plus, in each lane, the dot product of four weights and four activations.
// `MultiplyAdd` runs on any CPU that runs this build, and `DotProduct` where `has_dot_product()`.
// The latter is in assembly because an intrinsic would need its target on every caller.
#if defined(__AVX2__)
struct MultiplyAdd {
  static PADLESS_INLINE Words add(Words sums, Words weights, Words activations) {
#if defined(__AVX512F__)
    const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)activations);
    return sums + (Words)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#else
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations);
    return sums + (Words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
  }
};
struct DotProduct {
  static PADLESS_INLINE Words add(Words sums, Words weights, Words activations) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(activations));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(activations));
#endif
    return sums;
  }
};
constexpr uint32_t kOffsetInSums = 128;
#elif defined(__aarch64__)
struct MultiplyAdd {
  static PADLESS_INLINE Words add(Words sums, Words weights, Words activations) {
    const auto w = (int8x16_t)flip_offset(weights), a = (int8x16_t)activations;
    const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(a)), high = vmull_high_s8(w, a);
    return (Words)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
  }
};
struct DotProduct {
  static PADLESS_INLINE Words add(Words sums, Words weights, Words activations) {
    asm(
#if !defined(__ARM_FEATURE_DOTPROD)
        ".arch armv8.2-a+dotprod\n"
#endif
        "sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(flip_offset(weights)), "w"(activations));
    return sums;
  }
};
constexpr uint32_t kOffsetInSums = 0;
#else
struct MultiplyAdd {
  static PADLESS_INLINE Words add(Words sums, Words weights, Words activations) {
    const auto w = (Vec<uint16_t>)weights, a = (Vec<uint16_t>)activations;
    return sums + pairs((Vec<int16_t>)(w & 0xff), (Vec<int16_t>)(a << 8) >> 8) +
           pairs((Vec<int16_t>)(w >> 8), (Vec<int16_t>)a >> 8);
  }

 private:
  static PADLESS_INLINE Words pairs(Vec<int16_t> a, Vec<int16_t> b) {
#if defined(__SSE2__)
    return (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    const auto products = (Words)(a * b);  // each fits in 16 bits
    return (Words)(((Vec<int32_t>)(products << 16) >> 16) + ((Vec<int32_t>)products >> 16));
#endif
  }
};
using DotProduct = MultiplyAdd;
constexpr uint32_t kOffsetInSums = 128;
#endif

// Whether this CPU has VNNI of this build's width, or Arm's dot products.
bool has_dot_product();

// It starts as `has_dot_product()`. Tests clear it to reach the other variant.
extern std::atomic<bool> use_dot_product;

// Calls body(Dot{}) with the variant in use.
template <class Body>
PADLESS_INLINE void with_variant(Body body) {
  use_dot_product.load(std::memory_order_relaxed) ? body(DotProduct{}) : body(MultiplyAdd{});
}

struct RowScale {
  float scale;     // NaN if the row holds a NaN or an infinity
  uint32_t start;  // what each of its sums starts from
};

// Writes `count` floats as int8, and then zeros up to a multiple of kWidth. A dot product must take
// them four to a lane from the first on.
RowScale quantize_row(const float* row, int64_t count, int8_t* quantized);

// Rows from `quantize_row`.
struct Rows {
  Matrix<int8_t> values;
  RowScale* scales = nullptr;
};

// Weights [columns, depth] plus 128, in an order that serves every instruction set:
// [columns / kBlock, depth / 4, kBlock, 4], with both sizes rounded up.
constexpr int kBlock = kCacheLine / 4;
struct Blocked {
  const uint8_t* values;
  const float* scales;  // for each column, rounded up likewise
  int64_t depth;        // from 1 to kMostDepth
};

// c = start + a w^T for `columns` of w's, from `first` on. Both are multiples of kWidth. The other
// arguments are those of the float32 `multiply`.
void multiply(int64_t rows, int64_t first, int64_t columns, const Rows& a, const Blocked& w,
              Matrix<float> c, Matrix<const float> start, bool backwards = false);

}  // namespace padless::int8
