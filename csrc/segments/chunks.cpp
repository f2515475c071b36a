#include "segments/chunks.h"

namespace padless::segments {

// Bisects on the greatest cost, filling partitions greedily.
double partition(const Batch& batch, Costs costs, int parts, std::vector<int64_t>& bounds) {
  const Sequences sequences = batch.sequences();
  const int64_t tokens = batch.tokens();
  auto fits = [&](double most) {
    bounds.assign(1, 0);
    double cost = 0;
    for (int64_t b = 0; b < std::ssize(sequences); ++b) {
      double length = sequences[b].length;
      if (b > 0 && length > 0 && cost + length * costs.token > most) {
        if (std::ssize(bounds) == parts) return false;
        bounds.push_back(b);
        cost = 0;
      }
      bool leads_block = (b - bounds.back()) % kBlockSequences == 0;
      cost += length * (costs.token + (leads_block ? costs.step : 0));
    }
    bounds.push_back(sequences.size());
    return true;
  };
  double both = costs.token + costs.step;
  double low = std::max(sequences[0].length * both, tokens * costs.token / parts);
  double high = tokens * both + 1;
  while (high - low > 0.004 * high) {
    double middle = (low + high) / 2;
    (fits(middle) ? high : low) = middle;
  }
  fits(high);
  return high;
}

bool ChunkIterator::next(Chunk& chunk) {
  chunk.steps = chunk.first[0] = 0;
  for (; step_ >= 0 && step_ < block_[0].length; step_ += increment_) {
    auto running = [&](const Sequence& sequence) { return sequence.length > step_; };
    int count = std::partition_point(block_.begin(), block_.end(), running) - block_.begin();
    int size = chunk.size();
    if (size + count > kChunkTokens) break;
    for (const Sequence& sequence : block_.first(count)) {
      int64_t t = reverse_ ? sequence.length - 1 - step_ : step_;
      int64_t row = batch_.row(sequence, t);
      int64_t previous = step_ ? batch_.row(sequence, reverse_ ? t + 1 : t - 1) : -1;
      // A flag marks the boundary before its own token, so in reverse it is the previous token's.
      int64_t flag = reverse_ ? previous : row;
      chunk.tokens[size++] = {row, previous, resets_ && flag >= 0 && resets_[flag]};
    }
    chunk.first[++chunk.steps] = size;
  }
  return chunk.steps > 0;
}

}  // namespace padless::segments
