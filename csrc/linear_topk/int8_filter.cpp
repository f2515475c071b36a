#include "linear_topk/int8_filter.h"

#include <cmath>

#include "linear_topk/lanes.h"

namespace padless::linear_topk {
namespace {

using Ints = Vec<int32_t>;

// A step multiplies four bytes in each lane, and a 16-bit half of the lane gets two of them.
constexpr int kSteps = 4, kGroup = 4 * kSteps;
// Over a group, the positive q of a half add up to at most 128, and so do the negative ones, so
// their products with bytes fit in 16 bits. Rounding eight numbers can add 4.
constexpr float kMostSum = 124;
// A hit costs about as much as the norms of this many rows.
constexpr int kRowsForHit = 8;

constexpr int64_t longest_stride(int64_t width) { return round_up(width, kGroup) + 4; }

// Adds up the products of one group.
template <class Dot>
struct Group {
  static constexpr int kSums = kTileRows * 2;  // that fit in registers

  static PADLESS_INLINE void add(Words& sums, Words&, Words codes, Words queries, int) {
    sums = Dot::add(sums, codes, queries);
  }
};

#if defined(__AVX2__)
template <>
struct Group<int8::MultiplyAdd> {
  static constexpr int kSums = kTileRows * kPanelVectors / 2;

  static PADLESS_INLINE void add(Words& sums, Words& halves, Words codes, Words queries, int step) {
    using Halves = Vec<int16_t>;
    const Halves ones = splat<int16_t>(1);
#if defined(__AVX512F__)
    const auto pairs = (Halves)_mm512_maddubs_epi16((__m512i)codes, (__m512i)queries);
    const auto widen = [=](Words x) { return (Words)_mm512_madd_epi16((__m512i)x, (__m512i)ones); };
#else
    const auto pairs = (Halves)_mm256_maddubs_epi16((__m256i)codes, (__m256i)queries);
    const auto widen = [=](Words x) { return (Words)_mm256_madd_epi16((__m256i)x, (__m256i)ones); };
#endif
    halves = (Words)(step ? (Halves)halves + pairs : pairs);
    if (step == kSteps - 1) sums += widen(halves);
    // GCC would otherwise reorder the additions, and run out of registers.
    asm volatile("" : "+v"(step == kSteps - 1 ? sums : halves));
  }
};
#endif

// AMD's CPUs broadcast a float as they load it, but an integer in a vector unit.
PADLESS_INLINE Words splat_word(const uint8_t* p) {
#if defined(__AVX2__)
  Words word;
  asm("vbroadcastss %1, %0" : "=v"(word) : "m"(*reinterpret_cast<const uint8_t (*)[4]>(p)));
  return word;
#else
  return splat(load_lanes<uint32_t>(p, 4));
#endif
}

PADLESS_INLINE Words add_squares(Words sums, Words codes) {
  const auto odd = (Vec<int16_t>)codes >> 8, even = (Vec<int16_t>)(codes << 8) >> 8;
  const auto pairs = (Words)((Vec<uint16_t>)(odd * odd) + (Vec<uint16_t>)(even * even));
  return sums + (pairs & 0xffff) + (pairs >> 16);
}

// The scale that keeps a query within kMostSum. It is NaN, which lets every row pass, for a query
// that is not finite or whose scale has no inverse.
float scale_of(const float* x, int64_t width) {
  float most = 0, all = 0;
  for (int64_t first = 0; first < width; first += kGroup) {
    float sums[2][2] = {};
    for (int64_t d = first; d < std::min(first + kGroup, width); ++d) {
      sums[d / 2 % 2][x[d] < 0] += std::abs(x[d]);
    }
    for (auto [positive, negative] : sums) {
      most = std::max({most, positive, negative}), all += positive + negative;
    }
  }
  return all == 0 || (all < 0x1p100f && most > 0x1p-100f) ? most / kMostSum : NAN;
}

}  // namespace

Int8Filter::Int8Filter(Arena& arena, int64_t width, int64_t queries, int64_t rows)
    : width_(width),
      depth_(round_up(width, kGroup)),
      queries_(reinterpret_cast<int8_t*>(arena.take(queries * depth_ / 4))),
      scales_(arena.take(queries)),
      errors_(arena.take(queries)),
      starts_(reinterpret_cast<uint32_t*>(arena.take(queries))),
      rows_{
          reinterpret_cast<uint8_t*>(arena.take((rows * longest_stride(width) + kCacheLine) / 4))} {
}

void Int8Filter::set_queries(Matrix<const float> x, int64_t count) {
  count_ = round_up(count, kWidth), recent_hits_ = 0;
  std::fill_n(queries_, count_ * depth_, 0);
  for (int64_t q = 0; q < count_; ++q) {
    const float scale = scales_[q] = q < count ? scale_of(x[q], width_) : 0;
    int8_t* const lane = queries_ + q / kWidth * kWidth * depth_ + q % kWidth * 4;
    float errors = 0, squares = 0;
    int32_t sum = 0;
    for (int64_t d = 0; d < width_ && scale > 0; ++d) {
      const float exact = x[q][d] / scale;
      const int32_t rounded = exact + std::copysign(0.5f, exact);
      lane[d / 4 * kVectorBytes + d % 4] = rounded;
      sum += rounded, squares += exact * exact, errors += (exact - rounded) * (exact - rounded);
    }
    // The second term covers the rounding in float32, both here and in the scores themselves.
    errors_[q] = std::sqrt(errors) * 1.01f + std::sqrt(squares) * (width_ + 16) * 0x1p-23f;
    starts_[q] = -int8::kOffsetInSums * sum;
  }
}

void Int8Filter::copy_rows(const Int8Tile& tile) {
  // Rows that lie close together are copied as one run. Whatever is between them meets zeros.
  const bool close = tile.codes.stride >= width_ && tile.codes.stride <= longest_stride(width_);
  rows_.stride = close ? tile.codes.stride : depth_;
  const int64_t length = close ? (tile.rows - 1) * rows_.stride + width_ : width_;
  for (int64_t r = 0; r < (close ? 1 : tile.rows); ++r) {
    const Code* const from = tile.codes[r];
    uint8_t* const to = rows_[r];
    auto copy = [=](int64_t i, int64_t n) {
      store_lanes(to + i, int8::flip_offset(load_lanes<Words>(from + i, n)), kVectorBytes);
    };
    int64_t i = 0;
    for (; i + kVectorBytes <= length; i += kVectorBytes) copy(i, kVectorBytes);
    if (i < length) copy(i, length - i);
  }
}

// Of the codes of the rows that were copied.
float Int8Filter::largest_norm(int64_t rows) const {
  const int64_t whole = width_ / kVectorBytes * kVectorBytes;
  Vec<int8_t> mask{};
  std::memset(&mask, -1, width_ - whole);
  Floats most{};
  for (int64_t first = 0; first < rows; first += kWidth) {
    const Matrix<const uint8_t> from = rows_.from(first, 0);
    Words sums[kWidth] = {};
    for (int64_t d = 0; d < width_; d += kVectorBytes) {
      const Words kept = d < whole ? ~Words{} : (Words)mask;
      PADLESS_UNROLL for (int i = 0; i < kWidth; ++i) {
        const Words codes = int8::flip_offset(load_lanes<Words>(from[i] + d, kVectorBytes));
        sums[i] = add_squares(sums[i], codes & kept);
      }
    }
    Floats squares[kWidth];
    PADLESS_UNROLL for (int i = 0; i < kWidth; ++i) {
      squares[i] = __builtin_convertvector((Ints)sums[i], Floats);
    }
    const Floats each = sum_each(squares);  // rows beyond the last can only loosen the bound
    most = each > most ? each : most;
  }
  float largest = 0;
  for (int i = 0; i < kWidth; ++i) largest = std::max(largest, most[i]);
  return std::sqrt(largest);
}

// N vectors of queries, from `query` on.
template <class Dot, int N>
uint32_t* Int8Filter::search(const Int8Tile& tile, int64_t query, float norm,
                             const float* thresholds, uint32_t* hits) const {
  constexpr int M = std::min(Group<Dot>::kSums / N, kTileRows);
  const int64_t depth = depth_, stride = rows_.stride;
  const int8_t* const queries = queries_ + query * depth;
  Words starts[N];
  PADLESS_UNROLL for (int j = 0; j < N; ++j) {
    const Floats slack = load(errors_ + query + j * kWidth) * norm;
    starts[j] = load_lanes<Words>(starts_ + query + j * kWidth, kWidth) +
                (Words)(__builtin_convertvector(slack, Ints) + 1);
  }
  for (int64_t r = 0; r < tile.rows; r += M) {
    Words sums[M][N], halves[M][N];
    PADLESS_UNROLL for (int i = 0; i < M * N; ++i) sums[i / N][i % N] = starts[i % N];
    const uint8_t* codes = rows_[r];
    const int8_t* at = queries;
    if (query == 0) prefetch(address(tile.codes, r + tile.rows), M * (width_ + 4));
    do {
      PADLESS_UNROLL for (int step = 0; step < kSteps; ++step, at += kVectorBytes, codes += 4) {
        Words right[N];
        PADLESS_UNROLL for (int j = 0; j < N; ++j) {
          right[j] = load_lanes<Words>(at + j * kWidth * depth, kVectorBytes);
        }
        PADLESS_UNROLL for (int i = 0; i < M; ++i) {
          const Words left = splat_word(codes + i * stride);
          PADLESS_UNROLL for (int j = 0; j < N; ++j) {
            Group<Dot>::add(sums[i][j], halves[i][j], left, right[j], step);
          }
        }
      }
    } while (at < queries + kWidth * depth);

    uint32_t passed[M][N], any = 0;
    PADLESS_UNROLL for (int i = 0; i < M; ++i) {
      PADLESS_UNROLL for (int j = 0; j < N; ++j) {
        const int64_t q = query + j * kWidth;
        const Floats product =
            __builtin_convertvector((Ints)sums[i][j], Floats) * load(scales_ + q);
        const Floats bound = product * tile.scales[r + i] + tile.bias[r + i];
        any |= passed[i][j] = not_at_most(bound, load(thresholds + q));
      }
    }
    if (!any) [[likely]]
      continue;
    PADLESS_UNROLL for (int i = 0; i < M * N; ++i) {
      *hits = make_hit(r + i / N, query + i % N * kWidth, passed[i / N][i % N]);
      hits += passed[i / N][i % N] != 0;
    }
  }
  return hits;
}

int64_t Int8Filter::run(const Int8Tile& tile, const float* thresholds, uint32_t* hits) {
  copy_rows(tile);
  // Measuring the rows about halves the hits, which repays it only while they are many.
  const bool measures = recent_hits_ * kRowsForHit > tile.rows;
  const float norm = measures ? largest_norm(tile.rows) : 128 * std::sqrt(float(width_));
  uint32_t* end = hits;
  int8::with_variant([&]<class Dot>(Dot) {
    int64_t q = 0;
    for (; q + kWidth < count_; q += 2 * kWidth)
      end = search<Dot, 2>(tile, q, norm, thresholds, end);
    if (q < count_) end = search<Dot, 1>(tile, q, norm, thresholds, end);
  });
  recent_hits_ += (end - hits - recent_hits_) / 4;
  return end - hits;
}

}  // namespace padless::linear_topk
