// Attention within each row of a ragged batch. `ops/attention/_reference.py` is its definition.
//
//   q    [Nq, heads, D]        k  [Nk, kv_heads, D]
//   out  [Nq, heads, Dv]       v  [Nk, kv_heads, Dv]
//
// Scores are made a tile at a time, transposed: a key to a row, and a query to a vector lane. The
// softmax is then elementwise down the rows, and needs no sum across lanes, which would cost more
// than the products do on short rows. The loops see only whole vectors of float32: other operands
// are copied to buffers, a block at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "attention/prefetch.h"
#include "core/gemm.h"

namespace padless::attention {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // At most `count` from `first` on.
  Range part(int64_t first, int64_t count) const { return {first, std::min(first + count, end)}; }
};

// [items, heads, width] of any of the narrow or float32 types, with contiguous features.
class Heads {
 public:
  Heads() = default;
  template <class T>
  Heads(T* data, int64_t item_stride, int64_t head_stride, int64_t width)
      : data_(data),
        item_stride_(item_stride),
        head_stride_(head_stride),
        width_(width),
        element_bytes_(sizeof(T)),
        read_(read_as<T>),
        write_(write_as<T>) {}

  int64_t width() const { return width_; }
  int64_t padded_width() const { return round_up(width_, kWidth); }

  // to[i] = scale * self[first + i, head], and then zeros to the end of a vector.
  void read(int64_t first, int64_t count, int64_t head, Matrix<float> to, float scale = 1) const {
    read_(*this, first * item_stride_ + head * head_stride_, count, to, scale);
  }

  // The same items, where they lie if that is as good as a copy, and otherwise read into `buffer`.
  // Rows that are far apart share cache sets, which matters only if they are `reread`.
  Matrix<const float> view(int64_t first, int64_t count, int64_t head, Matrix<float> buffer,
                           bool reread) const {
    if (reread || element_bytes_ != sizeof(float) || width_ % kWidth) {
      read(first, count, head, buffer);
      return buffer;
    }
    return {static_cast<const float*>(data_) + first * item_stride_ + head * head_stride_,
            item_stride_};
  }

  // self[first + i, head] = from[i] * scales[i], or zeros where that scale is zero.
  void write(int64_t first, int64_t count, int64_t head, Matrix<const float> from,
             const float* scales) const {
    write_(*this, first * item_stride_ + head * head_stride_, count, from, scales);
  }

  // The memory of `heads` heads of some items. Heads that lie apart are left to the hardware.
  Runs runs(int64_t first, Range items, int64_t head, int64_t heads) const {
    const int64_t at = (first + items.begin) * item_stride_ + head * head_stride_;
    return {static_cast<const char*>(data_) + at * element_bytes_,
            heads == 1 || head_stride_ == width_ ? items.size() : 0, item_stride_ * element_bytes_,
            heads * width_ * element_bytes_};
  }

 private:
  template <class T>
  static void read_as(const Heads& self, int64_t at, int64_t count, Matrix<float> to, float scale) {
    const T* from = static_cast<const T*>(self.data_) + at;
    const int64_t width = self.width_, stride = self.item_stride_;
    for (int64_t i = 0; i < count; ++i) {
      for_vectors<T>(0, width, [&](int64_t d, auto lanes) {
        store(to[i] + d, load(from + i * stride + d, lanes) * scale);
      });
    }
  }

  template <class T>
  static void write_as(const Heads& self, int64_t at, int64_t count, Matrix<const float> from,
                       const float* scales) {
    T* to = static_cast<T*>(self.data_) + at;
    const int64_t width = self.width_, stride = self.item_stride_;
    for (int64_t i = 0; i < count; ++i) {
      const float scale = scales[i];
      for_vectors<T>(0, width, [&](int64_t d, auto lanes) {
        store(to + i * stride + d, scale == 0 ? Floats{} : load(from[i] + d) * scale, lanes);
      });
    }
  }

  void* data_ = nullptr;
  int64_t item_stride_ = 0, head_stride_ = 0, width_ = 0, element_bytes_ = 0;
  void (*read_)(const Heads&, int64_t, int64_t, Matrix<float>, float) = nullptr;
  void (*write_)(const Heads&, int64_t, int64_t, Matrix<const float>, const float*) = nullptr;
};

// Keys and values are worth copying for more queries than this.
constexpr int64_t kFewQueries = 64;

// The items of the next row that are fetched during one of `units` units of this one.
inline Range prefetched(int64_t items, int64_t unit, int64_t units) {
  items = std::min(items, kPrefetchedItems);
  return {items * unit / units, items * (unit + 1) / units};
}

// One row of the batch. Its queries and keys are numbered from 0.
struct Row {
  int64_t first_query, queries, first_key, keys;

  // How many steps query i is after key j. Rows align at their ends.
  int64_t distance(int64_t i, int64_t j) const { return i + keys - queries - j; }
};

struct Problem {
  Heads q, k, v;
  std::vector<Row> rows;
  int64_t heads, kv_heads;
  int64_t query_items, key_items;  // Nq and Nk
  int64_t nearest, farthest;       // the distances that are visible, inclusive
  float scale;
  bool silu;
  const float* bias;  // [heads, bias_size], or null
  int64_t bias_size;
  uint64_t seed;
  int cutoff;        // the smallest 16-bit draw that keeps a weight: 0 without dropout
  float kept_scale;  // of the weights that dropout keeps

  int64_t group() const { return heads / kv_heads; }
  int64_t widest() const { return std::max(q.padded_width(), v.padded_width()); }

  // The keys that any of these queries sees, and the queries that see any of these keys.
  Range keys_for(const Row& row, Range queries) const {
    const Range seen{row.distance(queries.begin, 0) - farthest,
                     row.distance(queries.end, 0) - nearest};
    return seen.within({0, row.keys});
  }
  Range queries_for(const Row& row, Range keys) const {
    const Range seeing{nearest - row.distance(0, keys.begin), farthest - row.distance(0, keys.end)};
    return seeing.within({0, row.queries});
  }
};

// `log_sums` is [heads, Nq], or null: the log of each softmax's divisor, which backward needs.
void forward(const Problem& problem, const Heads& out, float* log_sums, int threads);

// Contiguous, shaped like what they are the gradients of, and all written. `bias` may be null.
struct Gradients {
  float *q, *k, *v, *bias;
};

void backward(const Problem& problem, const Heads& out, const float* log_sums,
              const Heads& out_grad, const Gradients& gradients, int threads);

}  // namespace padless::attention
