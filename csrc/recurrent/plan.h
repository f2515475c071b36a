// How threads share a layer.
//
// They form teams. Each team takes its own sequences, and never waits for another. Within a team,
// each member takes a share of the hidden units, and so of the weights, and they meet once a step.
// Members suit few sequences and large weights; teams suit the rest. The plan depends only on the
// shapes and the thread count, so results repeat.
#pragma once

#include <memory>
#include <optional>

#include "core/activations.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "recurrent/layer.h"

namespace padless::recurrent {

// Part `part` of `parts` of [0, total), cut at whole vectors.
struct Share {
  int64_t begin, end;

  Share(int64_t total, int part, int parts) {
    int64_t vectors = ceil_div(total, kWidth);
    begin = std::min(total, vectors * part / parts * kWidth);
    end = std::min(total, vectors * (part + 1) / parts * kWidth);
  }
  int64_t size() const { return end - begin; }
  int64_t padded() const { return round_up(size(), kWidth); }

  static int64_t widest(int64_t total, int parts) {
    return ceil_div(ceil_div(total, kWidth), parts) * kWidth;
  }
};

struct Plan {
  // `passes` is how many times each token is multiplied by the weights.
  Plan(const Layer& layer, int threads, int passes);

  int members = 1;
  std::vector<int64_t> bounds;  // team t has the sequences [bounds[t], bounds[t + 1]), by rank
  bool pack;                    // whether there are enough tokens to repay packing the weights
  int64_t chunk_tokens, block_sequences;  // the most that this batch can put in either

  int teams() const { return bounds.size() - 1; }
  int threads() const { return teams() * members; }
};

// Hands out parts of one buffer. Without a buffer it only adds up their sizes.
class Arena {
 public:
  explicit Arena(float* data = nullptr) : data_(data) {}

  float* take(int64_t floats) {
    float* part = data_ ? data_ + used_ : nullptr;
    const int64_t taken = round_up(floats + kSanitized, kCacheLine / sizeof(float));
    if (part) forbid(part + floats, (taken - floats) * sizeof(float));
    used_ += taken;
    return part;
  }
  Matrix<float> take(int64_t rows, int64_t columns) {
    int64_t stride = spread_stride(columns);
    return {take(rows * stride), stride};
  }
  int64_t used() const { return used_; }

 private:
  float* data_;
  int64_t used_ = 0;
};

// A thread's place in the plan, and its memory.
struct Seat {
  const Plan& plan;
  int team, member;
  Arena own;            // this thread's alone
  Arena of_team;        // shared with its team
  Arena of_member;      // shared with those who have the same units in other teams
  int64_t team_floats;  // from one team's memory to the next
  Barrier *team_barrier, *all_barrier;

  void meet_team() const { team_barrier->wait(plan.members); }
  void meet_all() const { all_barrier->wait(plan.threads()); }

  // Calls body(block) on this team's sequences, in blocks of nearly equal size.
  template <class Body>
  void for_blocks(const Batch& batch, Body body) const {
    int64_t first = plan.bounds[team], count = plan.bounds[team + 1] - first;
    int64_t blocks = ceil_div(count, kBlockSequences);
    for (int64_t b = 0; b < blocks; ++b) {
      int64_t begin = count * b / blocks, end = count * (b + 1) / blocks;
      body(batch.sequences().subspan(first + begin, end - begin));
    }
  }
};

// Runs Worker(seat, layer, args...).run() on each thread of a plan. The constructor takes the
// worker's memory from the seat, the same amounts in every seat, and must do nothing else.
template <class Worker, class... Args>
void run_workers(const Layer& layer, int threads, int passes, const Args&... args) {
  const Plan plan(layer, threads, passes);
  Seat sizes{plan, 0, 0, Arena(), Arena(), Arena(), 0, nullptr, nullptr};
  Worker measure(sizes, layer, args...);
  const int64_t own = sizes.own.used(), of_team = sizes.of_team.used();
  const int64_t of_member = sizes.of_member.used();
  Scratch scratch(sizeof(float) *
                  (own * plan.threads() + of_team * plan.teams() + of_member * plan.members));
  float* const teams = scratch.as<float>() + own * plan.threads();
  float* const members = teams + of_team * plan.teams();
  std::vector<Barrier> barriers(plan.teams() + 1);

  int given = 0;
  parallel(plan.threads(), [&](int thread, int count) {
    if (thread == 0) given = count;
    if (count != plan.threads()) return;
    const int team = thread / plan.members, member = thread % plan.members;
    Seat seat{plan,
              team,
              member,
              Arena(scratch.as<float>() + own * thread),
              Arena(teams + of_team * team),
              Arena(members + of_member * member),
              of_team,
              &barriers[team],
              &barriers.back()};
    FlushDenormals flush;
    Worker(seat, layer, args...).run();
  });
  // OpenMP may give fewer threads than were asked for, and those would wait for ever for the rest.
  if (given != plan.threads()) run_workers<Worker>(layer, given, passes, args...);
}

// `count` floats from `from`, or zeros if that is null, then zeros to the end of the last vector.
PADLESS_INLINE void fill_row(float* to, const float* from, int64_t count) {
  for_vectors<float>(0, count, [&](int64_t i, auto lanes) {
    store(to + i, from ? load(from + i, lanes) : Floats{});
  });
}

// Element (row, column) of a matrix that may be absent.
template <class T>
PADLESS_INLINE T* at(Matrix<T> matrix, int64_t row, int64_t column) {
  return matrix.data ? matrix[row] + column : nullptr;
}

// Copies the inputs of a chunk's tokens [begin, end) to those rows of `to`.
inline void gather_inputs(const Layer& layer, const Chunk& chunk, int begin, int end,
                          Matrix<float> to) {
  constexpr int kAhead = 4;
  for (int i = begin; i < end; ++i) {
    if (i + kAhead < end) prefetch(layer.x[chunk.tokens[i + kAhead].row], layer.inputs);
    fill_row(to[i], layer.x[chunk.tokens[i].row], layer.inputs);
  }
}

}  // namespace padless::recurrent
