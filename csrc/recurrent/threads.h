// How threads share a layer.
//
// They form teams. Each team takes a partition of the sequences, and never waits for another during
// the time loop. Within a team, each member takes a share of the hidden units, and so of the
// weights, and a barrier ends each step. More members suit few sequences and large weights; more
// teams suit the rest. The plan depends only on the shapes and the thread count, so results repeat.
#pragma once

#include "core/activations.h"
#include "core/arena.h"
#include "core/parallel.h"
#include "core/share.h"
#include "recurrent/layer.h"

namespace padless::recurrent {

struct ThreadPlan {
  // `passes` is how many times each token is multiplied by the weights.
  ThreadPlan(const Layer& layer, int threads, int passes);

  int members = 1;
  std::vector<int64_t> bounds;  // team t has batch.sequences() [bounds[t], bounds[t + 1])
  bool pack;                    // whether there are enough tokens to repay packing the weights
  int64_t chunk_tokens, block_sequences;  // the most that this batch can put in either

  int teams() const { return bounds.size() - 1; }
  int threads() const { return teams() * members; }
};

// A thread's place in the plan, and its memory.
struct Worker {
  const ThreadPlan& plan;
  int team, member;
  Arena local;          // this thread's alone
  Arena team_memory;    // shared with its team
  Arena member_memory;  // shared with the workers that have the same units in other teams
  int64_t team_floats;  // from one team's memory to the next
  Barrier *team_barrier, *all_barrier;

  void sync_team() const { team_barrier->wait(plan.members); }
  void sync_all() const { all_barrier->wait(plan.threads()); }

  Sequences sequences(const Batch& batch) const {
    return batch.sequences().subspan(plan.bounds[team], plan.bounds[team + 1] - plan.bounds[team]);
  }
};

// Runs Loop(worker, layer, args...).run() on each thread of a plan. The constructor takes its
// memory from the worker's arenas, the same amounts on every worker, and must do nothing else.
template <class Loop, class... Args>
void run_workers(const Layer& layer, int threads, int passes, const Args&... args) {
  const ThreadPlan plan(layer, threads, passes);
  Worker sizes{plan, 0, 0, Arena(), Arena(), Arena(), 0, nullptr, nullptr};
  Loop measure(sizes, layer, args...);
  const int64_t per_thread = sizes.local.used(), per_team = sizes.team_memory.used();
  const int64_t per_member = sizes.member_memory.used();
  Scratch scratch(sizeof(float) * (per_thread * plan.threads() + per_team * plan.teams() +
                                   per_member * plan.members));
  float* const teams = scratch.as<float>() + per_thread * plan.threads();
  float* const members = teams + per_team * plan.teams();
  std::vector<Barrier> barriers(plan.teams() + 1);

  int given = 0;
  parallel(plan.threads(), [&](int thread, int count) {
    if (thread == 0) given = count;
    if (count != plan.threads()) return;
    const int team = thread / plan.members, member = thread % plan.members;
    Worker worker{plan,
                  team,
                  member,
                  Arena(scratch.as<float>() + per_thread * thread),
                  Arena(teams + per_team * team),
                  Arena(members + per_member * member),
                  per_team,
                  &barriers[team],
                  &barriers.back()};
    FlushDenormals flush;
    Loop(worker, layer, args...).run();
  });
  // OpenMP may give fewer threads than were asked for, and those would wait for ever for the rest.
  if (given != plan.threads()) run_workers<Loop>(layer, given, passes, args...);
}

}  // namespace padless::recurrent
