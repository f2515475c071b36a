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

namespace padless::recurrent {

struct Sequence {
  int64_t start, length;
  int64_t index;  // in the batch, which is where its initial and final states are
};

class Batch {
 public:
  // `x` and `index` are as in `Layer` in Python. Throws if they do not describe a batch.
  Batch(std::string_view layout, int64_t count, const Array& x, const Array& index);

  std::span<const Sequence> sequences() const { return sequences_; }
  int64_t size() const { return sequences_.size(); }
  int64_t rows() const { return rows_; }
  int64_t tokens() const { return tokens_; }

  int64_t row(const Sequence& sequence, int64_t t) const {
    return sequence.start + (steps_.empty() ? t * stride_ : steps_[t]);
  }

  // Zeroes the rows of `data` [rows, width] that hold no token. `data` may be null.
  void zero_padding(float* data, int64_t width, int threads) const;

 private:
  void read_offsets(const int64_t* offsets);
  void read_batch_sizes(const int64_t* sizes, int64_t steps);
  void read_lengths(const int64_t* lengths, int64_t spacing);

  std::vector<Sequence> sequences_;
  std::vector<int64_t> steps_;  // for packed input
  int64_t stride_ = 1, padded_length_ = 0, rows_ = 0, tokens_ = 0;
};

// The input and weight-gradient products run over this many tokens at once: enough to pay for a
// pass over the weights, and few enough for the gates to stay in the L2 cache.
constexpr int kChunkTokens = 192;

// The most sequences that go through time together. A step of them must fit in a chunk.
constexpr int kBlockSequences = 96;

struct Token {
  int64_t row;
  int64_t previous;  // the row visited one step earlier, or -1
  bool reset;        // whether the state is zeroed before it
};

// Some whole steps of a block of sequences. The j-th token of each step is sequence j's.
struct Chunk {
  int steps;
  int first[kChunkTokens + 1];  // step s has tokens [first[s], first[s + 1])
  Token tokens[kChunkTokens];

  int size() const { return first[steps]; }
};

// Cuts the steps of one direction over a block into chunks: in order for forward, last to first
// for backward.
class Walk {
 public:
  Walk(const Batch& batch, std::span<const Sequence> block, const bool* resets, bool reverse,
       bool last_to_first)
      : batch_(batch),
        block_(block),
        resets_(resets),
        reverse_(reverse),
        step_(last_to_first ? block[0].length - 1 : 0),
        increment_(last_to_first ? -1 : 1) {}

  // False once there are no steps left.
  bool next(Chunk& chunk);

 private:
  const Batch& batch_;
  std::span<const Sequence> block_;
  const bool* resets_;
  bool reverse_;
  int64_t step_, increment_;
};

}  // namespace padless::recurrent
