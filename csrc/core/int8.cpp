#include "core/int8.h"

#include <array>

#if defined(__AVX2__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace padless::int8 {
namespace {

using Ints = Vec<int32_t>;

// Lane i is lane i ^ Distance.
template <int Distance, class V>
PADLESS_INLINE V swap_lanes(V v) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return shuffle<(I ^ Distance)...>(v, v);
  }(std::make_index_sequence<kWidth>{});
}

template <int Distance = kWidth / 2, class Combine>
PADLESS_INLINE int32_t reduce(Ints v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return reduce<Distance / 2>(combine(v, swap_lanes<Distance>(v)), combine);
  }
}

// Rounds to the nearest, stores the low byte of each lane, and returns the integers.
PADLESS_INLINE Ints store_rounded(int8_t* to, Floats x) {
#if defined(__AVX512F__)
  const __m512i rounded = _mm512_maskz_cvtps_epi32(0xffff, x);
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, rounded);
#elif defined(__AVX2__)
  const __m256i rounded = _mm256_cvtps_epi32(x);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
  const __m128i bytes = _mm_packs_epi16(shorts, shorts);
#elif defined(__SSE2__)
  const __m128i rounded = _mm_cvtps_epi32(x), shorts = _mm_packs_epi32(rounded, rounded);
  const __m128i bytes = _mm_packs_epi16(shorts, shorts);
#elif defined(__aarch64__)
  const int32x4_t rounded = vcvtnq_s32_f32(x);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(rounded), vmovn_s32(rounded)));
#else
  const Ints rounded = __builtin_convertvector((x + 0x1.8p23f) - 0x1.8p23f, Ints);
  const auto bytes = __builtin_convertvector(rounded, Vec<int8_t, kWidth>);
#endif
  std::memcpy(to, &bytes, kWidth);
  return (Ints)rounded;
}

struct Product {
  const Rows& a;
  const Blocked& w;
  int64_t first;
  Matrix<float> c;
  Matrix<const float> start;
};

// `count` tiles of M rows from `row` on, for the N vectors from c's `column` on.
template <class Dot, int M, int N>
void tiles(const Product& product, int64_t row, int64_t count, int64_t column) {
  const Product p = product;
  const int64_t depth = round_up(p.w.depth, 4), stride = p.a.values.stride;
  const float* const scales = p.w.scales + p.first + column;
  static constexpr float kZeros[N * kWidth] = {};
  Matrix<const float> start =
      p.start.data ? p.start.from(row, column) : Matrix<const float>{kZeros, 0};
  Matrix<float> c = p.c.from(row, column);
  const uint8_t* weights[N];
  PADLESS_UNROLL for (int j = 0; j < N; ++j) {
    const uint64_t unit = p.first + column + j * kWidth;
    weights[j] = p.w.values + unit / kBlock * kBlock * depth + unit % kBlock * 4;
  }
  for (; count > 0; --count, row += M) {
    const RowScale* const row_scales = p.a.scales + row;
    Words sums[M][N];
    PADLESS_UNROLL for (int i = 0; i < M * N; ++i) sums[i / N][i % N] =
        splat(row_scales[i / N].start);
    const int8_t* activations = p.a.values[row];
    int64_t at = 0;
    do {
      Words right[N];
      PADLESS_UNROLL for (int j = 0; j < N; ++j) {
        right[j] = load_lanes<Words>(weights[j] + at, kVectorBytes);
      }
      PADLESS_UNROLL for (int i = 0; i < M; ++i) {
        const Words left = splat(load_lanes<uint32_t>(activations + i * stride, 4));
        PADLESS_UNROLL for (int j = 0; j < N; ++j) sums[i][j] =
            Dot::add(sums[i][j], right[j], left);
      }
      at += kCacheLine, activations += 4;
    } while (at < depth * kBlock);
    PADLESS_UNROLL for (int i = 0; i < M; ++i, c.data += c.stride, start.data += start.stride) {
      const float scale = row_scales[i].scale;
      PADLESS_UNROLL for (int j = 0; j < N; ++j) {
        const int at = j * kWidth;
        const Floats sum = __builtin_convertvector((Ints)sums[i][j], Floats);
        store(c.data + at, sum * load(scales + at) * scale + load(start.data + at));
      }
    }
  }
}

template <class Dot>
void multiply_with(const Product& p, int64_t rows, int64_t columns, bool backwards) {
  // Without one instruction for it, a step needs registers for its intermediate results.
  constexpr int kRows = std::is_same_v<Dot, MultiplyAdd> ? 5 : kTileRows;
  // One or two rows are bound by reading the weights, which is faster from several blocks at once.
  constexpr int kOneRowVectors = std::min(8, 4 * kBlock / kWidth);
  constexpr auto vectors_for = [](int64_t m) {
    return m == 1 ? kOneRowVectors : m == 2 ? 4 : kPanelVectors;
  };
  static constexpr auto kTiles = [=]<int... I>(std::integer_sequence<int, I...>) {
    return std::array{std::array{&tiles<Dot, I + 1, 1>, &tiles<Dot, I + 1, vectors_for(I + 1)>}...};
  }(std::make_integer_sequence<int, kRows>{});

  // Tiles of nearly equal height. Those of two rows and of three differ in width, so five rows are
  // always one tile.
  const int64_t count = ceil_div(rows, kRows), height = rows / count, taller = rows % count;
  const int64_t wide = vectors_for(height) * kWidth, whole = columns / wide;
  const int64_t strips = whole + columns % wide / kWidth;
  for (int64_t s = 0; s < strips; ++s) {
    const int64_t strip = backwards ? strips - 1 - s : s;
    const bool is_whole = strip < whole;
    const int64_t column = is_whole ? strip * wide : whole * wide + (strip - whole) * kWidth;
    if (taller) kTiles[height][is_whole](p, 0, taller, column);
    kTiles[height - 1][is_whole](p, taller * (height + 1), count - taller, column);
  }
}

}  // namespace

bool has_dot_product() {
#if defined(__AVX512F__)
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c >> 11 & 1);  // AVX-512 VNNI
#elif defined(__AVX2__)
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
         __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);  // AVX-VNNI
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

std::atomic<bool> use_dot_product = has_dot_product();

RowScale quantize_row(const float* row, int64_t count, int8_t* quantized) {
  // As integers, magnitudes keep their order, and NaN comes last. Halves cannot overflow.
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints most{};
  for_vectors<float>(0, count, [&](int64_t i, auto lanes) {
    const Floats half = load(row + i, lanes) * 0.5f, pair = half + swap_lanes<1>(half);
    most = larger(most, larger((Ints)half & 0x7fffffff, (Ints)pair & 0x7fffffff));
  });
  const float largest = std::bit_cast<float>(reduce(most, larger));
  const bool finite = largest <= std::numeric_limits<float>::max();
  if (!finite || largest < 0x1p-120f) {  // whose inverse would overflow
    std::fill_n(quantized, round_up(count, kWidth), 0);
    return {finite ? 0 : std::numeric_limits<float>::quiet_NaN(), 0};
  }
  // A pair's sum is then at most 127, and 128 once both are rounded.
  const float inverse = 63.5f / largest;
  Ints sum{};
  for_vectors<float>(0, count, [&](int64_t i, auto lanes) {
    sum += store_rounded(quantized + i, load(row + i, lanes) * inverse);
  });
  return {largest / 63.5f, -kOffsetInSums * reduce(sum, [](Ints a, Ints b) { return a + b; })};
}

void multiply(int64_t rows, int64_t first, int64_t columns, const Rows& a, const Blocked& w,
              Matrix<float> c, Matrix<const float> start, bool backwards) {
  if (rows == 0) return;
  const Product product{a, w, first, c, start};
  with_variant([&]<class Dot>(Dot) { multiply_with<Dot>(product, rows, columns, backwards); });
}

}  // namespace padless::int8
