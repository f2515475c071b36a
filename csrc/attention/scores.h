// What forward and backward both do to a tile of scores: the product, the bias, the mask, dropout.
#pragma once

#include <limits>

#include "attention/attention.h"
#include "core/activations.h"
#include "core/arena.h"
#include "core/philox.h"

namespace padless::attention {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Up to kPanel queries of one head, and some keys. Element (j, i) of `scores` belongs to key
// keys.begin + j and query queries.begin + i. Lanes past the last query hold nothing of use.
struct Panel {
  const Row& row;
  int64_t head;
  Range queries, keys;
  Matrix<float> scores;

  int64_t lanes() const { return round_up(queries.size(), kWidth); }
};

// Writes the transpose of `rows` [count, depth] as a packed right operand.
inline void pack_columns(Matrix<const float> rows, int64_t count, int64_t depth, float* packed) {
  for (int64_t i = 0; i < count; i += kWidth) {
    pack_transposed(rows.from(i, 0), count - i, depth, packed, i);
  }
}

class Scores {
 public:
  // For tiles of up to this many queries and keys.
  Scores(const Problem& problem, Arena& arena, int64_t queries, int64_t keys)
      : problem_(problem),
        philox_(problem.seed),
        bias_(arena.take(problem.bias ? queries + keys + kWidth : 0)),
        draws_(reinterpret_cast<uint16_t*>(
            arena.take(problem.cutoff ? (keys + kDrawnKeys) * kPanel / 2 : 0))) {}

  // Lays out a head's bias for each distance in a tile, so that a key's is one unaligned load.
  void begin_tile(const Row& row, int64_t head, Range queries, Range keys) {
    if (!problem_.bias) return;
    const float* bias = problem_.bias + head * problem_.bias_size;
    least_distance_ = row.distance(queries.begin, keys.end - 1);
    for (int64_t t = 0; t < queries.size() + keys.size() + kWidth; ++t) {
      bias_[t] = bias[std::clamp<int64_t>(least_distance_ + t, 0, problem_.bias_size - 1)];
    }
  }

  // Fills a panel of that tile from its `keys` and its packed `queries`. Hidden pairs get -inf.
  void compute(const Panel& panel, Matrix<const float> keys, const float* queries) const {
    const int64_t depth = problem_.q.width(), count = panel.keys.size(), lanes = panel.lanes();
    const Matrix<float> scores = panel.scores;
    multiply(count, lanes, depth, Left::rows(keys), Right::packed(queries, depth), scores, {});

    // Lane i of row j is at the distance `corner + i - j`.
    const int64_t corner = panel.row.distance(panel.queries.begin, panel.keys.begin);
    if (problem_.bias) {
      const float* bias = bias_ + (corner - least_distance_);
      for (int64_t i = 0; i < lanes; i += kWidth) {
        for (int64_t j = 0; j < count; ++j) {
          store(scores[j] + i, load(scores[j] + i) + load(bias + (i - j)));
        }
      }
    }
    Vec<int32_t> lane;
    for (int i = 0; i < kWidth; ++i) lane[i] = i;
    for (int64_t i = 0; i < lanes; i += kWidth) {
      // Row j hides the lanes below j - too_near, and those above j - too_far.
      const int64_t too_near = corner + i - problem_.nearest;
      const int64_t too_far = corner + i - problem_.farthest;
      for (int64_t j = std::max<int64_t>(too_near + 1, 0); j < count; ++j) {
        const auto hidden = lane < int32_t(j - too_near);
        store(scores[j] + i, hidden ? splat(-kInfinity) : load(scores[j] + i));
      }
      for (int64_t j = 0; j < std::min(too_far + kWidth - 1, count); ++j) {
        const auto hidden = lane > int32_t(j - too_far);
        store(scores[j] + i, hidden ? splat(-kInfinity) : load(scores[j] + i));
      }
    }
  }

  // Draws a panel's dropout mask. A Philox counter serves one key and eight queries, counted from
  // the row's start, so the mask depends on neither the tiles, the threads nor the build.
  void draw(const Panel& panel) {
    constexpr int kGroup = 8;
    const Row& row = panel.row;
    for (int64_t i = 0; i < panel.lanes(); i += kGroup) {
      const uint64_t query = row.first_query + panel.queries.begin + i;
      const uint64_t first = (query * problem_.heads + panel.head) * problem_.key_items +
                             row.first_key + panel.keys.begin;
      for (int64_t j = 0; j < panel.keys.size(); j += kDrawnKeys) {
        Words words[kStreams];
        philox_.draw(first + j, words);
        PADLESS_UNROLL for (int n = 0; n < kDrawnKeys; ++n) {
          std::memcpy(draws_ + (j + n) * kPanel + i, reinterpret_cast<char*>(words) + 16 * n, 16);
        }
      }
    }
  }

  // Zeroes what that mask drops of `values`, which is laid out like the panel's scores.
  void drop(const Panel& panel, Matrix<float> values) const {
    const int64_t count = panel.keys.size(), lanes = panel.lanes();
    const int cutoff = problem_.cutoff;
    const uint16_t* draws = draws_;
    for (int64_t i = 0; i < lanes; i += kWidth) {
      for (int64_t j = 0; j < count; ++j) {
        const auto draw = (Vec<int32_t>)extend(load_lanes<Shorts>(draws + j * kPanel + i, kWidth));
        store(values[j] + i, draw >= cutoff ? load(values[j] + i) : Floats{});
      }
    }
  }

 private:
  static constexpr int kStreams = 6, kDrawnKeys = kStreams * Philox::kCounters;

  const Problem& problem_;
  Philox philox_;
  float* bias_;
  uint16_t* draws_;  // [keys, kPanel]
  int64_t least_distance_ = 0;
};

// Working memory for each thread's `Worker`, which takes its buffers from an Arena.
template <class Worker>
class Workers {
 public:
  template <class... Args>
  explicit Workers(int threads, const Args&... args)
      : floats_(measure(args...)), memory_(threads * floats_ * sizeof(float)) {
    workers_.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) {
      Arena arena(memory_.as<float>() + thread * floats_);
      workers_.emplace_back(arena, args...);
    }
  }

  Worker& operator[](int thread) { return workers_[thread]; }

 private:
  template <class... Args>
  static int64_t measure(const Args&... args) {
    Arena arena;
    Worker(arena, args...);
    return arena.used();
  }

  int64_t floats_;
  Scratch memory_;
  std::vector<Worker> workers_;
};

}  // namespace padless::attention
