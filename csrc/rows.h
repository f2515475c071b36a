// Loops over the rows of a table, shared by lookups, their gradients and the optimizers.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "parallel.h"
#include "scratch.h"
#include "simd.h"

namespace padless {

constexpr int kRowsAhead = 16;  // enough misses in flight to cover the latency of memory

// Reaching a row costs about as much as reading this many elements of it.
constexpr int64_t row_cost(int64_t width) { return width + 32; }

template <class T>
PADLESS_INLINE void prefetch_row(const T* row, int64_t width) {
  prefetch(row, std::min<int64_t>(width, 1024 / sizeof(T)));  // the hardware follows longer ones
  __builtin_prefetch(row + width - 1);
}

// The sum of a vector's lanes, added in halves.
template <class V>
PADLESS_INLINE auto sum_lanes(V v) {
  constexpr int kHalf = sizeof v / sizeof v[0] / 2;
  if constexpr (kHalf == 1) {
    return v[0] + v[1];
  } else {
    Vec<std::remove_reference_t<decltype(v[0])>, kHalf> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes(halves[0] + halves[1]);
  }
}

template <class T, class U>
PADLESS_INLINE Wide<T> dot(const T* a, const U* b, int64_t n) {
  Vec<Wide<T>> sum{};
  for_vectors<T>(0, n,
                 [&](int64_t i, auto lanes) { sum += load(a + i, lanes) * load(b + i, lanes); });
  return sum_lanes(sum);
}

template <class T, class U>
PADLESS_INLINE void copy_row(T* to, const U* from, int64_t n, Wide<T> scale = 1) {
  for_vectors<T>(
      0, n, [=](int64_t i, auto lanes) { store(to + i, load(from + i, lanes) * scale, lanes); });
}

template <class T>
PADLESS_INLINE void fill_row(T* to, Wide<T> value, int64_t n) {
  for_vectors<T>(0, n, [=](int64_t i, auto lanes) { store(to + i, splat(value), lanes); });
}

// For working memory, whose length is whole vectors.
template <class W>
PADLESS_INLINE void add_row(W* to, const W* from, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes<W>) store(to + i, load(to + i) + load(from + i));
}

// Ranges of several jobs, of about equal cost, that threads take in turn.
class Tasks {
 public:
  // The threads that `work`, in elements, is worth waking.
  static int threads_for(int64_t work, int threads) {
    return std::clamp<int64_t>(work / 65536, 1, threads);
  }

  Tasks(int64_t work, int threads)
      : threads_(threads_for(work, threads)), share_(work / (threads_ == 1 ? 1 : 16 * threads_)) {}

  // Adds the items [0, n) of a job. cost_before(i) is the cost of those before i.
  template <class Cost>
  void add(size_t job, int64_t n, Cost cost_before) {
    for (int64_t first = 0; first < n;) {
      int64_t low = first + 1, high = n, limit = cost_before(first) + share_;
      while (low < high) {
        int64_t middle = (low + high) / 2;
        cost_before(middle) < limit ? low = middle + 1 : high = middle;
      }
      tasks_.push_back({job, first, low});
      first = low;
    }
  }

  // Calls body(thread, job, first, last) for each range.
  template <class Body>
  void run(Body body) const {
    std::atomic<size_t> next = 0;
    parallel(threads_, [&](int thread, int) {
      for (size_t i; (i = next++) < tasks_.size();) {
        body(thread, tasks_[i].job, tasks_[i].first, tasks_[i].last);
      }
    });
  }

 private:
  struct Task {
    size_t job;
    int64_t first, last;
  };
  int threads_;
  int64_t share_;
  std::vector<Task> tasks_;
};

// Sums of scaled rows. A bag of a table's rows is one such sum, and so are the gradients of the
// bags that used one row. One thread adds up a whole sum in order, so the thread count changes no
// bit.
template <class T>
class RowSums {
 public:
  using W = Wide<T>;

  RowSums(int64_t widest, int threads)
      : stride_(round_up(widest, kCacheLine)),
        buffer_(std::max<int64_t>(2 * stride_, kStaged)),
        memory_((stride_ + threads * buffer_) * sizeof(W)) {
    std::memset(memory_.as<void>(), 0, stride_ * sizeof(W));
  }

  const T* zeros() const { return memory_.as<T>(); }

  // One of a thread's two rows of working memory, whose length is whole vectors.
  W* spare(int thread, int which) const {
    return memory_.as<W>() + stride_ + thread * buffer_ + which * stride_;
  }

  // For each r in [first, last), sums the terms [starts[r], starts[r + 1]).
  //   fill(begin, n, rows, scales)       lists n terms, from `begin` on
  //   emit(r, n, sums, stride, totals)   takes n sums from r on, and each one's sum of scales
  template <class Start, class Fill, class Emit>
  PADLESS_INLINE void run(int thread, const Start* starts, int64_t first, int64_t last,
                          int64_t width, Fill fill, Emit emit) const {
    const int64_t stride = round_up(std::max<int64_t>(width, 1), kLanes<T>);
    const int staged = std::clamp<int64_t>(kStaged / stride, 1, kTerms);
    const int64_t limit = starts[last];
    W* sums = spare(thread, 0);
    Terms terms;
    auto list = [&](int64_t begin, int n) __attribute__((noinline)) {
      int ahead = std::min<int64_t>(n + kAhead, limit - begin);
      fill(begin, ahead, terms.rows, terms.scales);
      for (int i = ahead; i < n + kAhead; ++i) terms.rows[i] = zeros();
    };
    terms.ends[0] = 0;
    while (first < last) {
      int64_t begin = starts[first];
      int count = 0, most = std::min<int64_t>(kTerms, last - first);
      for (; count < most && starts[first + count + 1] - begin <= kTerms; ++count) {
        terms.ends[count + 1] = starts[first + count + 1] - begin;
      }
      const bool in_pieces = count == 0;  // which also keeps a long sum's rounding error small
      if (in_pieces) {
        W* piece = spare(thread, 1);
        double total = 0;
        fill_row(sums, 0, stride);
        for (int64_t end = starts[first + 1]; begin < end; begin += kTerms) {
          terms.ends[1] = std::min<int64_t>(kTerms, end - begin);
          list(begin, terms.ends[1]);
          sum(terms, 0, 1, width, piece, stride);
          add_row(sums, piece, stride);
          total += terms.totals[0];
        }
        terms.totals[0] = total;
        count = 1;
      } else {
        list(begin, terms.ends[count]);
      }
      for (int done = 0; done < count; done += staged) {
        int n = std::min(staged, count - done);
        if (!in_pieces) sum(terms, done, done + n, width, sums, stride);
        emit(first + done, n, sums, stride, terms.totals + done);
      }
      first += count;
    }
  }

 private:
  static constexpr int kTerms = 256;    // listed at once
  static constexpr int kAhead = 32;     // most rows are hot, so look further than kRowsAhead
  static constexpr int kStaged = 1024;  // elements summed before they are emitted
  static constexpr int kTile = 8;       // vectors summed in registers

  struct Terms {
    const T* rows[kTerms + kAhead];
    W scales[kTerms + kAhead], totals[kTerms];
    int ends[kTerms + 1];
  };

  static void sum(Terms& terms, int first, int last, int64_t width, W* sums, int64_t stride) {
    static constexpr auto tiles = []<int... K>(std::integer_sequence<int, K...>) {
      return std::array{sum_tile<K + 1>...};
    }(std::make_integer_sequence<int, kTile>{});
    for (int64_t column = 0; column < width; column += kTile * kLanes<T>) {
      int64_t n = std::min<int64_t>(width - column, kTile * kLanes<T>);
      tiles[(n - 1) / kLanes<T>](terms, first, last, column, n, sums + column, stride);
    }
  }

  template <int K>
  static void sum_tile(Terms& terms, int first, int last, int64_t column, int64_t n, W* sums,
                       int64_t stride) {
    constexpr int kWhole = (K - 1) * kLanes<T>;
    for (int r = first, i = terms.ends[first]; r < last; ++r, sums += stride) {
      Vec<W> sum[K] = {};
      W total = 0;
      for (int end = terms.ends[r + 1]; i < end; ++i) {
        const T *row = terms.rows[i] + column, *later = terms.rows[i + kAhead] + column;
        prefetch(later, kWhole + 1);
        __builtin_prefetch(later + n - 1);
        W scale = terms.scales[i];
        total += scale;
#pragma GCC unroll 8
        for (int k = 0; k < K - 1; ++k) sum[k] += load(row + k * kLanes<T>) * scale;
        sum[K - 1] += load(row + kWhole, n - kWhole) * scale;
      }
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) store(sums + k * kLanes<T>, sum[k]);
      terms.totals[r] = total;
    }
  }

  int64_t stride_, buffer_;
  Scratch memory_;
};

}  // namespace padless
