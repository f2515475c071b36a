// Vectors as wide as this build's instruction set, and loads and stores for every element type.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define PADLESS_INLINE inline __attribute__((always_inline))
#define PADLESS_UNROLL _Pragma("GCC unroll 32")  // so that arrays of vectors stay in registers

namespace padless {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int kCacheLine = 64;

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type that arithmetic on a stored T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kVectorBytes / sizeof(T)>
using Vec = typename VectorOf<T, N>::type;

// How many stored Ts one load or store moves.
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Wide<T>);

using Floats = Vec<float>;
using Words = Vec<uint32_t>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Subtracting zero, unlike adding it, keeps -0 and so compiles to a bare broadcast.
template <class T>
PADLESS_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

// Lanes I... of `a` followed by `b`.
template <int... I, class V>
PADLESS_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){I...});
#endif
}

// 16-bit floats, as the bits of one vector's worth.
using Shorts = Vec<uint16_t, kLanes<float>>;

PADLESS_INLINE Words extend(Shorts x) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

PADLESS_INLINE Floats widen(Shorts x, BFloat16) { return (Floats)(extend(x) << 16); }

PADLESS_INLINE Shorts narrow(Floats x, BFloat16) {
  Words bits = (Words)x;
  Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : splat(0x7fc0u), Shorts);
}

PADLESS_INLINE Floats widen(Shorts x, Half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)x);
#else
  Words size = extend(x) & 0x7fff, sign = (extend(x) & 0x8000) << 16;
  Words tiny = (Words)(__builtin_convertvector((Vec<int32_t>)size, Floats) * 0x1p-24f);
  Words normal = (size << 13) + (size >= 0x7c00 ? splat(224u << 23) : splat(112u << 23));
  return (Floats)(sign | (size < 0x400 ? tiny : normal));
#endif
}

PADLESS_INLINE Shorts narrow(Floats x, Half) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  Words size = (Words)x & 0x7fffffff, sign = ((Words)x >> 16) & 0x8000;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  Words tiny = (Words)((Floats)size + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  Words normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  Words huge = x == x ? splat(0x7c00u) : splat(0x7e00u);
  Words bits = size < (113u << 23) ? tiny : size < (143u << 23) ? normal : huge;
  return __builtin_convertvector(sign | bits, Shorts);
#endif
}

// The first `n` lanes of V from memory; the rest are zero and their addresses are not touched.
template <class V, class T>
PADLESS_INLINE V load_lanes(const T* p, int64_t n) {
  V v{};
  if (n * sizeof(T) >= sizeof(V)) {
    std::memcpy(&v, p, sizeof v);
    return v;
  }
#if defined(__AVX512F__)
  uint64_t bytes = (uint64_t{1} << n * sizeof(T)) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(bytes, p);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(bytes, p);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(T) >= 4) {
    auto mask = Vec<int32_t>{0, 4, 8, 12, 16, 20, 24, 28} < int32_t(n * sizeof(T));
    return (V)_mm256_maskload_ps((const float*)p, (__m256i)mask);
  }
#endif
  V part{};  // not `v`, which would then live in memory on the fast path too
  std::memcpy(&part, p, n * sizeof(T));
  return part;
}

template <class V, class T>
PADLESS_INLINE void store_lanes(T* p, V v, int64_t n) {
  if (n * sizeof(T) >= sizeof(V)) {
    std::memcpy((void*)p, &v, sizeof v);
    return;
  }
#if defined(__AVX512F__)
  uint64_t bytes = (uint64_t{1} << n * sizeof(T)) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(p, bytes, (__m512i)v);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(p, bytes, (__m256i)v);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(T) >= 4) {
    auto mask = Vec<int32_t>{0, 4, 8, 12, 16, 20, 24, 28} < int32_t(n * sizeof(T));
    return _mm256_maskstore_ps((float*)p, (__m256i)mask, (__m256)v);
  }
#endif
  V part = v;
  std::memcpy((void*)p, &part, n * sizeof(T));
}

// min(n, kLanes<T>) elements at any alignment, widened. Lanes past `n` are zero.
template <class T>
PADLESS_INLINE Vec<Wide<T>> load(const T* p, int64_t n = kLanes<T>) {
  if constexpr (std::is_floating_point_v<T>) {
    return load_lanes<Vec<T>>(p, n);
  } else {
    return widen(load_lanes<Shorts>(p, n), T{});
  }
}

// Stores min(n, kLanes<T>) elements, rounded to the nearest T.
template <class T>
PADLESS_INLINE void store(T* p, Vec<Wide<T>> v, int64_t n = kLanes<T>) {
  if constexpr (std::is_floating_point_v<T>) {
    store_lanes(p, v, n);
  } else {
    store_lanes(p, narrow(v, T{}), n);
  }
}

// Calls body(i, n) for each vector of [begin, end). `n`, for load and store, is a compile-time
// constant everywhere but in the tail.
template <class T, class Body>
PADLESS_INLINE void for_vectors(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + kLanes<T> <= end; i += kLanes<T>) body(i, std::integral_constant<int, kLanes<T>>{});
  if (i < end) body(i, end - i);
}

template <class T>
PADLESS_INLINE void prefetch(const T* p, int64_t n) {
  for (int64_t i = 0; i < n; i += kCacheLine / sizeof(T)) __builtin_prefetch(p + i);
}

}  // namespace padless
