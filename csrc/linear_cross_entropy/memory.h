// The loss's working memory. Each struct takes its parts from an arena, or only measures them.
#pragma once

#include "core/arena.h"
#include "linear_cross_entropy/problem.h"

namespace padless::linear_cross_entropy {

template <class T>
T* take(Arena& arena, int64_t count) {
  return reinterpret_cast<T*>(arena.take(count * sizeof(T) / sizeof(float)));
}

// For each item of a block, over some of its classes. A million float32 additions would drift.
struct Totals {
  Totals(Arena& arena, int64_t block)
      : largest(arena.take(block)),
        exponentials(take<double>(arena, block)),
        logits(take<double>(arena, block)),
        classes(take<double>(arena, block)) {}

  float* largest;
  double* exponentials;      // the sum of exp(logit - largest)
  double *logits, *classes;  // their sum and their number, for label smoothing
};

struct TeamMemory {
  TeamMemory(Arena& arena, const Problem& p, const Plan& plan)
      : x(arena.take(plan.block, p.width)),
        x_transposed(arena.take(packed_size(p.width, plan.block))),
        target_logits(arena.take(plan.block)) {}

  Matrix<float> x;
  float *x_transposed, *target_logits;
};

// The other members of the team read `own` and `x_grad`.
struct MemberMemory {
  MemberMemory(Arena& arena, const Problem& p, const Plan& plan)
      : own(arena, plan.block),
        all(arena, plan.block),
        x_grad(arena.take(p.x_grad ? plan.block : 0, p.width)),
        tile(arena.take(plan.tile, plan.block)),
        rows(arena.take(plan.tile, p.width)),
        tails(arena.take(plan.tile * kWidth)),
        ids(take<uint32_t>(arena, plan.tile)),
        targets(take<uint32_t>(arena, plan.block)),
        items(take<int64_t>(arena, plan.block)),
        scales(arena.take(plan.block)),
        factors(arena.take(plan.block)),
        uniform(arena.take(plan.block)),
        kept(arena.take(plan.kept_tiles * (plan.tile + 1) * plan.block)) {}

  Totals own, all;       // over this member's classes, and over all
  Matrix<float> x_grad;  // from this member's classes
  Matrix<float> tile;    // logits, and then their gradients
  Matrix<float> rows;    // the tile's rows of the table
  float* tails;          // the last, partial vector of each row of the table's gradient
  uint32_t *ids, *targets;
  int64_t* items;
  // A logit's gradient is factor * exp(logit - largest) - uniform, and at the target a further
  // -scale * (1 - smoothing).
  float *scales, *factors, *uniform;
  // For each tile and each vector of items: the running maximum, and then for each class
  // exp(logit - that).
  float* kept;
};

// Where a team sums the table's gradient. The first team uses the result itself.
struct TableGradient {
  TableGradient(Arena& arena, const Problem& p, bool first)
      : weight(first || !p.weight_grad ? p.weight_grad : arena.take(p.classes * p.width)),
        bias(first || !p.bias_grad ? p.bias_grad : arena.take(p.classes)) {}

  float *weight, *bias;
};

// In floats, for all threads.
inline int64_t memory_for(const Problem& p, const Plan& plan) {
  Arena team, member, copy;
  TeamMemory(team, p, plan), MemberMemory(member, p, plan), TableGradient(copy, p, false);
  return team.used() * plan.teams + member.used() * plan.threads() + copy.used() * (plan.teams - 1);
}

}  // namespace padless::linear_cross_entropy
