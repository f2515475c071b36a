// How a loop over time divides a batch: partitions among threads, blocks of sequences within a
// partition, and chunks of steps within a block. All take sequences longest first.
#pragma once

#include "segments/batch.h"

namespace padless::segments {

// Products that do not depend on the state run over this many tokens at once: enough to pay for a
// pass over the weights, and few enough for the results to stay in the L2 cache.
constexpr int kChunkTokens = 192;

// The most sequences that go through time together. A step of them must fit in a chunk.
constexpr int kBlockSequences = 96;

// The cost of a token, and of one step of a block whatever its size. Any unit will do.
struct Costs {
  double token, step;
};

// Cuts a batch with tokens into at most `parts` partitions of nearly equal cost, none of them
// without a token. Partition p gets sequences() [bounds[p], bounds[p + 1]). Returns the greatest
// cost.
double partition(const Batch& batch, Costs costs, int parts, std::vector<int64_t>& bounds);

// Calls body(block) on blocks of nearly equal size.
template <class Body>
void for_blocks(Sequences sequences, Body body) {
  const int64_t count = sequences.size(), blocks = ceil_div(count, kBlockSequences);
  for (int64_t b = 0; b < blocks; ++b) {
    const int64_t begin = count * b / blocks, end = count * (b + 1) / blocks;
    body(sequences.subspan(begin, end - begin));
  }
}

struct Token {
  int64_t row;
  int64_t previous;  // the row of the step before, in this direction, or -1
  bool reset;        // whether the state is zeroed before it
};

// Some whole steps of a block. The j-th token of each step is sequence j's.
struct Chunk {
  int steps;
  int first[kChunkTokens + 1];  // step s has tokens [first[s], first[s + 1])
  Token tokens[kChunkTokens];

  int size() const { return first[steps]; }
};

// Yields the steps of a block in chunks. With `reverse`, step 0 is each sequence's last token. With
// `last_to_first`, as in a backward pass, the steps come in the opposite order. `resets` is [rows],
// or null.
class ChunkIterator {
 public:
  ChunkIterator(const Batch& batch, Sequences block, const bool* resets, bool reverse,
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
  Sequences block_;
  const bool* resets_;
  bool reverse_;
  int64_t step_, increment_;
};

}  // namespace padless::segments
