#include "core/gemm.h"

#include <algorithm>
#include <array>
#include <utility>

namespace padless {
namespace {

// A panel this deep stays in the L2 cache while every tile of rows passes over it. Summing in
// blocks also bounds the rounding error.
constexpr int64_t kDepthBlock = 256;

// What tiles ask the cache for as they go: tile t, at depth k, address + t * tile + k * step.
struct Wanted {
  uintptr_t address, tile, step;

  static Wanted floats(const float* data, int64_t tile, int64_t step) {
    return {reinterpret_cast<uintptr_t>(data), tile * sizeof(float), step * sizeof(float)};
  }
};

// c[count * M, N vectors] = start + a b, with M rows at a time in registers. Unless `kMany`, the
// count is 1, which spares a thin product the setting up of a loop.
template <int M, int N, bool kMany = false>
void tiles(int64_t count, int64_t depth, const Left& left_operand, const float* panel,
           int64_t b_step, Matrix<float> c, Matrix<const float> start, const Wanted& wanted) {
  // Two FMA units with a latency of four need eight sums in flight, so thin tiles split the depth.
  constexpr int kSplit = M * N <= 2 ? 4 : M * N <= 4 ? 2 : 1;
  const Left a = left_operand;
  const Wanted asked = wanted;
  for (int64_t t = 0; t < (kMany ? count : 1); ++t) {
    Floats sums[kSplit][M][N];
    PADLESS_UNROLL for (int i = 0; i < kSplit * M * N; ++i) sums[i / (M * N)][i / N % M][i % N] =
        Floats{};
    if (start.data) {
      PADLESS_UNROLL for (int i = 0; i < M; ++i) prefetch(start[i], N * kWidth);
    }

    const float *column = a.data + t * M * a.row, *b = panel;
    uintptr_t ahead = asked.address + t * asked.tile;
    auto step = [&](Floats(&into)[M][N]) __attribute__((always_inline)) {
      // Thinner tiles have no load to spare.
      if (M > 2) __builtin_prefetch(reinterpret_cast<const void*>(ahead));
      ahead += asked.step;
      Floats right[N];
      PADLESS_UNROLL for (int j = 0; j < N; ++j) right[j] = load(b + j * kWidth);
      PADLESS_UNROLL for (int i = 0; i < M; ++i) {
        Floats left = splat(column[i * a.row]);
        PADLESS_UNROLL for (int j = 0; j < N; ++j) into[i][j] += left * right[j];
      }
      column += a.step;
      b += b_step;
    };
    int64_t left = depth / kSplit;
#if defined(__AVX2__) && !defined(__AVX512F__)
    // Advancing the pointers is a sixth of a step's instructions, and a core that runs two threads
    // has none to spare. The empty statements keep GCC from spilling or reloading operands.
    if constexpr (M >= 4 && N == kPanelVectors) {
      int64_t rows[M];
      PADLESS_UNROLL for (int i = 0; i < M; ++i) rows[i] = i * a.row;
      const bool contiguous = a.step == 1 && b_step == kPanel && 2 * asked.step <= kCacheLine;
      for (; contiguous && left >= 4; left -= 4, column += 4, b += 4 * kPanel) {
        PADLESS_UNROLL for (int s = 0; s < 4; ++s) {
          if (s % 2 == 0) __builtin_prefetch(reinterpret_cast<const void*>(ahead + s * asked.step));
          Floats right[N];
          PADLESS_UNROLL for (int j = 0; j < N; ++j) {
            right[j] = load(b + s * kPanel + j * kWidth);
            asm volatile("" : "+x"(right[j]));
          }
          PADLESS_UNROLL for (int i = 0; i < M; ++i) {
            if (i) asm volatile("" : "+r"(rows[i]));
            const Floats factor = splat((column + s)[rows[i]]);
            PADLESS_UNROLL for (int j = 0; j < N; ++j) sums[0][i][j] += factor * right[j];
          }
        }
        ahead += 4 * asked.step;
      }
    }
#endif
    for (; left > 0; --left) {
      PADLESS_UNROLL for (int s = 0; s < kSplit; ++s) step(sums[s]);
    }
    for (left = depth % kSplit; left > 0; --left) step(sums[0]);

    PADLESS_UNROLL for (int i = 0; i < M * N; ++i) {
      PADLESS_UNROLL for (int s = 1; s < kSplit; ++s) sums[0][i / N][i % N] +=
          sums[s][i / N][i % N];
    }
    if (start.data) {
      PADLESS_UNROLL for (int i = 0; i < M; ++i, start.data += start.stride) {
        PADLESS_UNROLL for (int j = 0; j < N; ++j) sums[0][i][j] += load(start.data + j * kWidth);
      }
    }
    PADLESS_UNROLL for (int i = 0; i < M; ++i, c.data += c.stride) {
      PADLESS_UNROLL for (int j = 0; j < N; ++j) store(c.data + j * kWidth, sums[0][i][j]);
    }
  }
}

template <size_t... I>
constexpr auto make_tiles(std::index_sequence<I...>) {
  return std::array{&tiles<I / kPanelVectors + 1, I % kPanelVectors + 1>...};
}
constexpr auto kTiles = make_tiles(std::make_index_sequence<kTileRows * kPanelVectors>{});

Matrix<const float> from(Matrix<const float> start, int64_t row, int64_t column) {
  return start.data ? start.from(row, column) : start;
}

// A product of up to this many rows is bound by reading b. Several panels at once give it enough
// sums in flight, and the hardware more streams to prefetch; asking for them only slows it.
constexpr int kThinRows = 3;
constexpr int thin_panels(int64_t rows) { return rows == 1 ? 8 / kPanelVectors : 2; }

// c = start + a b for M rows, and `groups` times thin_panels(M) panels.
template <int M>
void thin_tiles(int64_t groups, int64_t depth, Left a, Right b, Matrix<float> c,
                Matrix<const float> start, bool backwards) {
  constexpr int P = thin_panels(M), N = P * kPanelVectors;
  for (int64_t g = 0; g < groups; ++g) {
    const int64_t panel = (backwards ? groups - 1 - g : g) * P;
    for (int64_t k = 0; k < depth; k += kDepthBlock) {
      Floats sums[M][N];
      PADLESS_UNROLL for (int i = 0; i < M * N; ++i) sums[i / N][i % N] = Floats{};
      const float *column = a.data + k * a.step, *row = b.data + panel * b.panel + k * b.step;
      for (int64_t left = std::min(kDepthBlock, depth - k); left > 0; --left) {
        Floats lefts[M];
        PADLESS_UNROLL for (int i = 0; i < M; ++i) lefts[i] = splat(column[i * a.row]);
        PADLESS_UNROLL for (int j = 0; j < N; ++j) {
          const Floats right = load(row + j / kPanelVectors * b.panel + j % kPanelVectors * kWidth);
          PADLESS_UNROLL for (int i = 0; i < M; ++i) sums[i][j] += lefts[i] * right;
        }
        column += a.step, row += b.step;
      }
      const Matrix<const float> before = from(k ? c : start, 0, panel * kPanel);
      if (before.data) {
        PADLESS_UNROLL for (int i = 0; i < M * N; ++i) sums[i / N][i % N] +=
            load(before[i / N] + i % N * kWidth);
      }
      PADLESS_UNROLL for (int i = 0; i < M * N; ++i) {
        store(c[i / N] + panel * kPanel + i % N * kWidth, sums[i / N][i % N]);
      }
    }
  }
}

constexpr auto kLaneIndices = std::make_index_sequence<kWidth>{};

// The sums of neighbouring lanes: a's, then b's.
template <size_t... I>
PADLESS_INLINE Floats add_pairs(Floats a, Floats b, std::index_sequence<I...>) {
  return shuffle<(2 * I)...>(a, b) + shuffle<(2 * I + 1)...>(a, b);
}

// The lanes of a and b in turn, from lane `First` of each.
template <int First, size_t... I>
PADLESS_INLINE Floats interleave(Floats a, Floats b, std::index_sequence<I...>) {
  return shuffle<(First + I / 2 + I % 2 * kWidth)...>(a, b);
}

// c[M, 4] = start + a w^T, for four rows of w.
template <int M>
PADLESS_INLINE void dot_tile(int64_t depth, Matrix<const float> a, const float* const (&w)[4],
                             Matrix<float> c, Matrix<const float> start) {
  Floats sums[M][4];
  PADLESS_UNROLL for (int i = 0; i < M * 4; ++i) sums[i / 4][i % 4] = Floats{};
  for_vectors<float>(0, depth, [&](int64_t k, auto lanes) __attribute__((always_inline)) {
    Floats left[M];
    PADLESS_UNROLL for (int i = 0; i < M; ++i) left[i] = load(a[i] + k, lanes);
    PADLESS_UNROLL for (int j = 0; j < 4; ++j) {
      Floats right = load(w[j] + k, lanes);
      PADLESS_UNROLL for (int i = 0; i < M; ++i) sums[i][j] += left[i] * right;
    }
  });
  PADLESS_UNROLL for (int i = 0; i < M; ++i) {
    Floats sum = add_pairs(add_pairs(sums[i][0], sums[i][1], kLaneIndices),
                           add_pairs(sums[i][2], sums[i][3], kLaneIndices), kLaneIndices);
    for (int left = kWidth; left > 4; left /= 2) sum = add_pairs(sum, sum, kLaneIndices);
    Vec<float, 4> four = {sum[0], sum[1], sum[2], sum[3]};
    if (start.data) four += load_lanes<Vec<float, 4>>(start[i], 4);
    store_lanes(c[i], four, 4);
  }
}

}  // namespace

void multiply(int64_t rows, int64_t columns, int64_t depth, Left a, Right b, Matrix<float> c,
              Matrix<const float> start, bool backwards, Upcoming upcoming) {
  if (rows == 0 || columns == 0 || depth == 0) return;
  if (const int64_t width = thin_panels(rows) * kPanel;
      rows <= kThinRows && columns >= width && !upcoming.bytes) {
    constexpr std::array kThinTiles{&thin_tiles<1>, &thin_tiles<2>, &thin_tiles<3>};
    const int64_t done = columns / width * width;
    kThinTiles[rows - 1](columns / width, depth, a, b, c, start, backwards);
    b.data += done / kPanel * b.panel;
    return multiply(rows, columns - done, depth, a, b, c.from(0, done), from(start, 0, done));
  }
  // Tiles of nearly equal height, as 4 + 3 rows run faster than 6 + 1.
  const int64_t count = ceil_div(rows, kTileRows), height = rows / count, taller = rows % count;
  const int64_t panels = ceil_div(columns, kPanel);
  // How many bytes of the next block a tile asks for at each step. A lone tile asks for half.
  const uintptr_t share = ceil_div(kPanel * sizeof(float), std::max<int64_t>(count, 2));
  // In 256ths of a byte: how much of `upcoming` each step of a tile asks for, and all have so far.
  const int64_t pace = upcoming.bytes ? ceil_div(upcoming.bytes * 256, panels * count * depth) : 0;
  int64_t asked = 0;
  for (int64_t p = 0; p < panels; ++p) {
    const int64_t panel = backwards ? panels - 1 - p : p, column = panel * kPanel;
    const int64_t vectors = std::min<int64_t>(kPanel, columns - column) / kWidth;
    const int64_t next_panel = std::clamp<int64_t>(panel + (backwards ? -1 : 1), 0, panels - 1);
    for (int64_t k = 0; k < depth; k += kDepthBlock) {
      const int64_t deep = std::min(kDepthBlock, depth - k);
      const float* right = b.data + panel * b.panel + k * b.step;
      const float* next = k + deep < depth ? right + deep * b.step : b.data + next_panel * b.panel;
      for (int64_t t = 0, row = 0; t < count;) {
        const int64_t m = height + (t < taller);
        // A shallow tile takes only a few hundred cycles, so all the full ones share a call.
        const int64_t n =
            m == kTileRows && vectors == kPanelVectors ? (taller ? taller : count) : 1;
        const Left left{a.data + row * a.row + k * a.step, a.row, a.step};
        // Read by columns, `a` needs a new cache line at each step. Otherwise the tiles share the
        // fetching of b's next block, for which the first would wait if b outgrows the L2 cache.
        Wanted wanted = a.step > 1
                            ? Wanted::floats(left.data + 8 * a.step + m - 1, m * a.row, a.step)
                            : Wanted{uintptr_t(next) + t * deep * share, deep * share, share};
        if (pace) {
          wanted = {reinterpret_cast<uintptr_t>(upcoming.data) + asked / 256,
                    uintptr_t(pace * deep / 256), uintptr_t(ceil_div(pace, 256))};
          asked += pace * deep * n;
        }
        const auto run = n > 1 ? &tiles<kTileRows, kPanelVectors, true>
                               : kTiles[(m - 1) * kPanelVectors + vectors - 1];
        run(n, deep, left, right, b.step, c.from(row, column), from(k ? c : start, row, column),
            wanted);
        t += n, row += n * m;
      }
    }
  }
}

void multiply_unpacked(int64_t rows, int64_t columns, int64_t depth, Matrix<const float> a,
                       Matrix<const float> w, Matrix<float> c, Matrix<const float> start,
                       bool backwards) {
  constexpr int kMostRows = kPanelVectors == 4 ? 4 : 3;
  const int64_t groups = ceil_div(columns, 4), last = columns - 1;
  for (int64_t g = 0; g < groups; ++g) {
    const int64_t j = 4 * (backwards ? groups - 1 - g : g);
    const float* const four[] = {w[j], w[std::min(j + 1, last)], w[std::min(j + 2, last)],
                                 w[std::min(j + 3, last)]};
    int64_t i = 0;
    auto run = [&]<int M>(std::integral_constant<int, M>) __attribute__((always_inline)) {
      for (; i + M <= rows; i += M) {
        dot_tile<M>(depth, a.from(i, 0), four, c.from(i, j), from(start, i, j));
      }
    };
    run(std::integral_constant<int, kMostRows>{});
    run(std::integral_constant<int, 2>{});
    run(std::integral_constant<int, 1>{});
  }
}

void pack_transposed(Matrix<const float> w, int64_t count, int64_t depth, float* packed,
                     int64_t column) {
  float* out = packed + column / kPanel * depth * kPanel + column % kPanel;
  for_vectors<float>(0, depth, [&](int64_t k, auto lanes) {
    Floats v[kWidth], next[kWidth];
    PADLESS_UNROLL for (int i = 0; i < kWidth; ++i) v[i] =
        i < count ? load(w[i] + k, lanes) : Floats{};
    PADLESS_UNROLL for (int done = 1; done < kWidth; done *= 2) {
      PADLESS_UNROLL for (int i = 0; i < kWidth / 2; ++i) {
        next[2 * i] = interleave<0>(v[i], v[i + kWidth / 2], kLaneIndices);
        next[2 * i + 1] = interleave<kWidth / 2>(v[i], v[i + kWidth / 2], kLaneIndices);
      }
      PADLESS_UNROLL for (int i = 0; i < kWidth; ++i) v[i] = next[i];
    }
    PADLESS_UNROLL for (int i = 0; i < kWidth; ++i) {
      if (i < lanes) store(out + (k + i) * kPanel, v[i]);
    }
  });
}

void pack_row(const float* row, int64_t count, float* packed, int64_t k, int64_t depth,
              int64_t columns) {
  for (int64_t j = 0; j < columns; j += kWidth) {
    store(packed + (j / kPanel * depth + k) * kPanel + j % kPanel,
          j < count ? load(row + j, count - j) : Floats{});
  }
}

}  // namespace padless
