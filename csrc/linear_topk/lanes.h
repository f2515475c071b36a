// The vector operations of a search.
#pragma once

#include <bit>
#include <utility>

#include "core/gemm.h"
#include "core/rows.h"

namespace padless::linear_topk {

// A bit for each lane in which a > b, or either is NaN.
PADLESS_INLINE uint32_t not_at_most(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ));
#elif defined(__SSE2__)
  return _mm_movemask_ps(_mm_cmpnle_ps(a, b));
#else
  return sum_lanes(~(Words)(a <= b) & Words{1, 2, 4, 8});
#endif
}

// A row of a tile, the first of a vector of queries, and a bit for each lane that passed.
constexpr uint32_t make_hit(int64_t row, int64_t query, uint32_t passed) {
  return row << 24 | query << 16 | passed;
}

// Calls body(row, query) for each of the bits.
template <class Body>
PADLESS_INLINE void for_each_hit(const uint32_t* hits, int64_t count, Body body) {
  for (int64_t h = 0; h < count; ++h) {
    for (uint32_t passed = hits[h] & 0xffff; passed; passed &= passed - 1) {
      body(hits[h] >> 24, (hits[h] >> 16 & 0xff) + std::countr_zero(passed));
    }
  }
}

// Lane i is the sum of lanes i and i ^ Bit: those of b if i has the bit, and otherwise those of a.
template <int Bit, size_t... I>
PADLESS_INLINE Floats fold(Floats a, Floats b, std::index_sequence<I...>) {
  return shuffle<(I & Bit ? kWidth + I : I)...>(a, b) +
         shuffle<(I & Bit ? kWidth + (I ^ Bit) : I ^ Bit)...>(a, b);
}

// Lane i is the sum of the lanes of v[i]. Every such sum is taken in the same order.
template <int Count = kWidth>
PADLESS_INLINE Floats sum_each(const Floats* v) {
  if constexpr (Count == 1) {
    return *v;
  } else {
    return fold<Count / 2>(sum_each<Count / 2>(v), sum_each<Count / 2>(v + Count / 2),
                           std::make_index_sequence<kWidth>{});
  }
}

// The dot products of x, which has zeros up to a whole vector, with kWidth rows. Meanwhile it
// prefetches as many bytes as it reads, from the address `ahead` on, if that is not 0.
template <class T>
PADLESS_INLINE Floats dot_products(const float* x, Matrix<const T> rows, int64_t width,
                                   uintptr_t ahead) {
  constexpr int kBytes = kWidth * kWidth * sizeof(T);
  Floats sums[kWidth];
  PADLESS_UNROLL for (Floats& sum : sums) sum = Floats{};
  for_vectors<float>(0, width, [&](int64_t d, auto lanes) __attribute__((always_inline)) {
    if (ahead) {
      prefetch(reinterpret_cast<const char*>(ahead), kBytes);
      ahead += kBytes;
    }
    const Floats query = load(x + d);
    PADLESS_UNROLL for (int i = 0; i < kWidth; ++i) sums[i] += query * load(rows[i] + d, lanes);
  });
  return sum_each(sums);
}

}  // namespace padless::linear_topk
