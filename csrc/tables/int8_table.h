// A table in int8: row v is codes[v] * scales[v]. padless/ops/tables/_int8_table.py makes these.
#pragma once

#include "core/array.h"
#include "core/gemm.h"

namespace padless {

struct Code {
  int8_t value;
};

// Up to 8 bytes, and then zeros, without the call that a memcpy of unknown length is.
PADLESS_INLINE uint64_t load_bytes(const Code* p, int64_t n) {
  auto ends = [=]<class T>(T) {
    const uint64_t last = load_lanes<T>(p + n - sizeof(T), sizeof(T));
    return load_lanes<T>(p, sizeof(T)) | last << 8 * (n - sizeof(T));
  };
  if (n >= 8) return load_lanes<uint64_t>(p, 8);
  return n >= 4 ? ends(uint32_t{}) : n >= 2 ? ends(uint16_t{}) : n ? ends(uint8_t{}) : 0;
}

// As for the other element types, in simd.h.
PADLESS_INLINE Floats load(const Code* p, int64_t n = kWidth) {
#if defined(__AVX512F__)
  const __m128i bytes = n >= kWidth ? _mm_loadu_si128(reinterpret_cast<const __m128i*>(p))
                                    : _mm_maskz_loadu_epi8((1u << n) - 1, p);
  const auto codes = _mm512_maskz_cvtepi8_epi32(0xffff, bytes);
#elif defined(__AVX2__)
  const auto codes =
      _mm256_cvtepi8_epi32(n >= kWidth ? _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))
                                       : _mm_cvtsi64_si128(load_bytes(p, n)));
#else
  // Each byte goes to the top of its lane, and comes down again with its sign.
  const auto bytes = (Vec<uint8_t>)Words{uint32_t(load_bytes(p, std::min<int64_t>(n, kWidth)))};
  const auto pairs =
      (Vec<uint16_t>)shuffle<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>(bytes, bytes);
  const auto codes = (Vec<int32_t>)shuffle<0, 8, 1, 9, 2, 10, 3, 11>(pairs, pairs) >> 24;
#endif
  return __builtin_convertvector((Vec<int32_t>)codes, Floats);
}

// The address of a row that may not exist, to prefetch.
template <class T>
PADLESS_INLINE const T* address(Matrix<const T> rows, uint64_t id) {
  return reinterpret_cast<const T*>(uintptr_t(rows.data) + id * rows.stride * sizeof(T));
}

struct Int8Table {
  Int8Table() = default;

  // The scales may lie among the codes, each after its row.
  Int8Table(const Array& code_array, const Array& scale_array, int64_t rows, int64_t width) {
    codes.data = reinterpret_cast<Code*>(code_array.strided<int8_t>("the table", {rows, width}));
    scales.data = scale_array.strided<float>("the table's scales", {rows, 1});
    codes.stride = code_array.stride(0), scales.stride = scale_array.stride(0);
  }

  float scale(int64_t row) const { return *scales[row]; }

  Matrix<const Code> codes;
  Matrix<const float> scales;
};

}  // namespace padless
