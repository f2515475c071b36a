// Sums of scaled rows. A bag of a table's rows is one such sum, and so are the gradients of the
// bags that used one row. One thread adds up a whole sum in order, so the thread count changes no
// bit.
//
// A Job describes the sums, and is copied so that its fields can stay in registers:
//   count                 the number of terms in all
//   start(r)              the first term of sum r, which ends where the next starts
//   values + offset(i)    term i's row. If it is skipped, the offset may be anything.
//   scale(i), skips(i)    what multiplies that row, and whether to leave it out
//   result(r), stride     where sum r goes, and how far apart the results are
//   plain                 whether a result is just its sum
//   finish(r, terms)      otherwise, the function that makes it from each vector of the sum
//   kTiles                how much build time the job is worth
#pragma once

#include <algorithm>

#include "core/simd.h"

namespace padless {

constexpr int kPiece = 256;  // adding a long sum in pieces keeps its rounding error small

enum class Tiles {
  kFew,    // one loop for every sum, in a few sizes of tile
  kShort,  // and a leaner loop for short sums
  kMany,   // and more sizes, so that a wide row takes fewer passes
};

// How K vectors cover a tile's columns: in part of one, with the last overlapping its neighbour so
// as to need no mask, or exactly.
enum class Fit { kNarrow, kOverlap, kExact };

// The columns [column, column + n) of the sums.
template <class T, int K, Fit kFit, class Job>
struct SumTile {
  using V = Vec<Wide<T>>;
  static constexpr int64_t kBytes = K * kLanes<T> * sizeof(T);
  // Most rows are in the cache, so it takes many to keep enough misses in flight. But they must
  // stay in the L1 cache until they are used, and CPUs with AVX-512 mostly have a larger one.
  static constexpr int64_t kAhead =
      std::clamp<int64_t>((kVectorBytes == 64 ? 16384 : 8192) / kBytes, 16, 64);
  // The prefetch of a row's last byte stands in for its last line. A row that starts within a line
  // has one more, and in a wide tile that is worth another instruction.
  static constexpr int64_t kSpared = K < 8 || kFit == Fit::kExact ? kCacheLine : 0;
  static constexpr int64_t kPrefetched = std::max<int64_t>(kBytes - kSpared, 1);

  int64_t column, n;

  int64_t lanes() const { return kFit == Fit::kNarrow ? n % kLanes<T> : kLanes<T>; }
  int64_t at(int k) const {
    return k < K - 1 || kFit != Fit::kOverlap ? k * kLanes<T> : n - kLanes<T>;
  }

  // Adds the terms [i, end), and returns how many it skipped. Term `end + ahead - 1` must exist.
  PADLESS_INLINE int64_t add(const Job& job, int64_t i, int64_t end, int64_t ahead,
                             V (&sum)[K]) const {
    const T* values = job.values + column;
    int64_t skipped = 0;
    for (; i < end; ++i) {
      const uintptr_t later = uintptr_t(values) + job.offset(i + ahead) * sizeof(T);
      PADLESS_UNROLL
      for (int64_t byte = 0; byte < kPrefetched; byte += kCacheLine) {
        __builtin_prefetch((const void*)(later + byte));
      }
      __builtin_prefetch((const void*)(later + at(K - 1) * sizeof(T) + kBytes / K - 1));
      if (job.skips(i)) [[unlikely]] {
        ++skipped;
        continue;
      }
      const T* row = values + job.offset(i);
      const Wide<T> scale = job.scale(i);
      PADLESS_UNROLL
      for (int k = 0; k < K; ++k) sum[k] += load(row + at(k), lanes()) * scale;
    }
    return skipped;
  }

  __attribute__((noinline)) static void any_sums(SumTile tile, const Job& shared, int64_t first,
                                                 int64_t last) {
    const Job job = shared;
    for (int64_t r = first, i = job.start(first); r < last; ++r) {
      const int64_t end = job.start(r + 1);
      int64_t terms = end - i;
      V whole[K] = {};
      for (int64_t stop; i < end; i = stop) {
        stop = std::min(i + kPiece, end);
        V sum[K] = {};
        terms -= tile.add(job, i, stop, std::min(kAhead, job.count - stop), sum);
        PADLESS_UNROLL
        for (int k = 0; k < K; ++k) whole[k] += sum[k];
      }
      if (!job.plain) {
        const auto finish = job.finish(r, terms);
        PADLESS_UNROLL
        for (int k = 0; k < K; ++k) whole[k] = finish(whole[k]);
      }
      auto* out = job.result(r) + tile.column;
      PADLESS_UNROLL
      for (int k = 0; k < K; ++k) store(out + tile.at(k), whole[k], tile.lanes());
    }
  }

  // Plain sums of one piece, with `kAhead` terms after them. Returns the first that is longer.
  // These are bound by the instructions that fit in flight, so this is two bare loops.
  __attribute__((noinline)) static int64_t short_sums(SumTile tile, const Job& shared, int64_t r,
                                                      int64_t last) {
    const Job job = shared;
    auto* out = job.result(r) + tile.column;
    for (int64_t i = job.start(r), end; r < last; ++r, i = end, out += job.stride) {
      end = job.start(r + 1);
      if (end - i > kPiece) [[unlikely]]
        break;
      V sum[K] = {};
      tile.add(job, i, end, kAhead, sum);
      PADLESS_UNROLL
      for (int k = 0; k < K; ++k) store(out + tile.at(k), sum[k], tile.lanes());
    }
    return r;
  }

  void run(const Job& job, int64_t first, int64_t last) const {
    if constexpr (Job::kTiles != Tiles::kFew) {
      int64_t stop = job.plain ? last : first;
      while (stop > first && job.start(stop) > job.count - kAhead) --stop;
      auto run_short = [&] {
        if constexpr (Job::kTiles == Tiles::kMany && K % 2 == 0 && K <= 8) {
          using Exact = SumTile<T, K, Fit::kExact, Job>;
          if (n == K * kLanes<T>) return Exact::short_sums({column, n}, job, first, stop);
        }
        return short_sums(*this, job, first, stop);
      };
      while (first < stop && (first = run_short()) < stop) {
        any_sums(*this, job, first, first + 1);
        ++first;
      }
    }
    if (first < last) any_sums(*this, job, first, last);
  }
};

// Each tile is a pass over the terms, so the first of `kSizes` that fits is taken.
template <class T, int... kSizes, class Job>
void sum_tiles(const Job& job, int64_t first, int64_t last, int64_t width) {
  if (width < kLanes<T>) return SumTile<T, 1, Fit::kNarrow, Job>{0, width}.run(job, first, last);
  // Several tiles take turns over runs of sums, while the rows' pages are still in the TLB.
  constexpr int64_t kRunTerms = 256;
  for (int64_t end = first; first < last; first = end) {
    if (((ceil_div(width, kLanes<T>) == kSizes) || ...)) end = last;
    while (end < last && job.start(end) - job.start(first) < kRunTerms) {
      end = std::min(end + 8, last);
    }
    for (int64_t column = 0, n = 0; column < width; column += n) {
      auto takes = [&]<int K>() {
        if (width - column <= (K - 1) * kLanes<T>) return false;
        n = std::min<int64_t>(width - column, K * kLanes<T>);
        SumTile<T, K, Fit::kOverlap, Job>{column, n}.run(job, first, end);
        return true;
      };
      (takes.template operator()<kSizes>() || ...);
    }
  }
}

template <class T, class Job>
void sum_rows(const Job& job, int64_t first, int64_t last, int64_t width) {
  if (width == 0) return;
  if constexpr (Job::kTiles == Tiles::kMany) {
    sum_tiles<T, 16, 13, 12, 8, 7, 6, 5, 4, 3, 2, 1>(job, first, last, width);
  } else {
    sum_tiles<T, 8, 4, 3, 2, 1>(job, first, last, width);
  }
}

}  // namespace padless
