// Where the tokens of a batch lie, and the order in which the kernels visit them.
//
// Token t of a sequence is in row `start + step(t)`, which covers every layout, so no data is ever
// sorted or padded. Sequences are visited longest first: those still running at any step are then
// the first few.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "core/array.h"

namespace padless::segments {

struct Sequence {
  int64_t start, length;
  int64_t index;  // its position in the batch
};

using Sequences = std::span<const Sequence>;

class Batch {
 public:
  // `count` sequences in the rows of `x`. Throws if the arguments do not describe a batch.
  //
  //   layout         x             index
  //   "ragged"       [N, ...]      offsets [B + 1]
  //   "packed"       [N, ...]      batch_sizes [T]
  //   "time_major"   [T, B, ...]   lengths [B], or None if all are T
  //   "batch_first"  [B, T, ...]   the same
  Batch(std::string_view layout, int64_t count, const Array& x, const Array& index);

  Sequences sequences() const { return sequences_; }  // longest first; ties in the batch's order
  int64_t size() const { return sequences_.size(); }
  int64_t rows() const { return rows_; }  // tokens and padding
  int64_t tokens() const { return tokens_; }

  int64_t row(const Sequence& sequence, int64_t t) const {
    return sequence.start + (steps_.empty() ? t * stride_ : steps_[t]);
  }

  // Zeroes the rows of `data` [rows, width] that hold no token. `data` may be null.
  void zero_padding(float* data, int64_t width, int threads) const;

 private:
  void read_batch_sizes(const int64_t* sizes, int64_t steps);
  void read_lengths(const int64_t* lengths, int64_t spacing);

  std::vector<Sequence> sequences_;
  std::vector<int64_t> steps_;  // the first row of each step, for packed input
  int64_t stride_ = 1, padded_length_ = 0, rows_ = 0, tokens_ = 0;
};

}  // namespace padless::segments
