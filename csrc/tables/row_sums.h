// Sums of scaled rows. A bag of a table's rows is one such sum, and so are the gradients of the
// bags that used one row. One thread adds up a whole sum in order, so the thread count changes no
// bit.
//
// A Job describes the sums, and is copied so that its fields can stay in registers:
//   count                 the number of terms in all
//   start(r)              the first term of sum r, which ends where the next starts
//   values + offset(i)    term i's row
//   scale(i), skips(i)    what multiplies that row, and whether to leave it out
//   finish(r, terms, f)   calls f(out, map) to store map(v) for each vector v of sum r
#pragma once

#include <algorithm>
#include <utility>

#include "core/simd.h"

namespace padless {

constexpr int kPiece = 256;  // adding a long sum in pieces keeps its rounding error small

// The columns [column, column + n) of the sums [first, last), in K vectors. The last one overlaps
// its neighbour so as to need no mask, unless the whole row is `kNarrow`er than a vector.
//
// Short sums are bound by branch prediction, so the usual path takes no branch but its two loops.
template <class T, int K, bool kNarrow, class Job>
__attribute__((noinline)) void sum_tile(const Job& shared, int64_t first, int64_t last,
                                        int64_t column, int64_t n, int64_t ahead) {
  using V = Vec<Wide<T>>;
  const Job job = shared;
  const int64_t lanes = kNarrow ? n % kLanes<T> : kLanes<T>, final_term = job.count - 1;
  auto at = [=](int k) { return kNarrow ? 0 : k < K - 1 ? k * kLanes<T> : n - kLanes<T>; };
  const T* values = job.values + column;

  for (int64_t r = first, i = job.start(first); r < last; ++r) {
    const int64_t end = job.start(r + 1);
    int64_t terms = end - i;
    V sum[K] = {};
    auto add_until = [&](int64_t stop) __attribute__((always_inline)) {
      for (; i < stop; ++i) {
        const T* later = values + job.offset(std::min(i + ahead, final_term));
        prefetch(later, std::max<int>(1, K * kLanes<T> - int(kCacheLine / sizeof(T))));
        __builtin_prefetch(later + n - 1);
        if (job.skips(i)) [[unlikely]] {
          --terms;
          continue;
        }
        const T* row = values + job.offset(i);
        const Wide<T> scale = job.scale(i);
#pragma GCC unroll 8
        for (int k = 0; k < K; ++k) sum[k] += load(row + at(k), lanes) * scale;
      }
    };
    if (terms <= kPiece) [[likely]] {
      add_until(end);
    } else {
      V whole[K] = {};
      while (i < end) {
        add_until(std::min(i + kPiece, end));
        for (int k = 0; k < K; ++k) whole[k] += std::exchange(sum[k], V{});
      }
      for (int k = 0; k < K; ++k) sum[k] = whole[k];
    }
    job.finish(r, terms, [&](auto* out, auto map) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) store(out + column + at(k), map(sum[k]), lanes);
    });
  }
}

template <class T, class Job>
void sum_tiles(const Job& job, int64_t first, int64_t last, int64_t width, int64_t ahead) {
  if (width < kLanes<T>) return sum_tile<T, 1, true>(job, first, last, 0, width, ahead);
  for (int64_t column = 0, n; column < width; column += n) {
    n = std::min<int64_t>(width - column, 8 * kLanes<T>);
    if (n > 7 * kLanes<T>) {
      sum_tile<T, 8, false>(job, first, last, column, n, ahead);
    } else if (n > 3 * kLanes<T>) {
      sum_tile<T, 4, false>(job, first, last, column, n = std::min<int64_t>(n, 4 * kLanes<T>),
                            ahead);
    } else if (n > 2 * kLanes<T>) {
      sum_tile<T, 3, false>(job, first, last, column, n, ahead);
    } else if (n > kLanes<T>) {
      sum_tile<T, 2, false>(job, first, last, column, n, ahead);
    } else {
      sum_tile<T, 1, false>(job, first, last, column, n, ahead);
    }
  }
}

template <class T, class Job>
void sum_rows(const Job& job, int64_t first, int64_t last, int64_t width) {
  if (width == 0) return;
  // Most rows are in the cache, so it takes many to keep enough misses in flight. But they must
  // stay in the L1 cache until they are used, and CPUs with AVX-512 mostly have a larger one.
  constexpr int64_t kBytesAhead = kVectorBytes == 64 ? 16384 : 8192;
  const int64_t ahead = std::clamp<int64_t>(kBytesAhead / (width * sizeof(T)), 16, 64);
  if (width <= 4 * kLanes<T>) return sum_tiles<T>(job, first, last, width, ahead);
  // Several tiles take turns over runs of sums, while the rows' pages are still in the TLB.
  constexpr int64_t kRunTerms = 256;
  for (int64_t end = first; first < last; first = end) {
    do end = std::min(end + 8, last);
    while (end < last && job.start(end) - job.start(first) < kRunTerms);
    sum_tiles<T>(job, first, end, width, ahead);
  }
}

}  // namespace padless
