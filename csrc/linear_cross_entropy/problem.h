// The softmax cross entropy of x weight^T + bias - log_q, and its gradients, without the logits.
//
//   x        [N, D]   an item in each row; those whose target is `ignore_index` are never read
//   weight   [V, D]
//   targets  [N]      in [0, V), or `ignore_index`; the binding has checked this
//
// The kernel visits C classes: the `negatives`, or else the rows [first, first + C) of the table.
// With negatives, an item's target is one more class of its own, and hides those equal to it.
#pragma once

#include "core/any_floats.h"

namespace padless::linear_cross_entropy {

struct Problem {
  int64_t items, width, table_rows;  // N, D, V
  int64_t counted;                   // items that are not ignored
  int64_t first, classes;            // C
  AnyFloats x, weight, bias, log_q;
  const int64_t* targets;
  bool sampled;
  const int64_t* negatives;  // [C]
  int64_t ignore_index;
  float smoothing;

  // Item i's gradients are multiplied by scale * upstream[i], or by scale alone.
  float scale;
  const float* upstream;

  // [N, 2] from an earlier call: each item's largest logit, and its sum of exp(logit - largest).
  // They spare the first pass, so no loss is found. Without them, C must be all the classes.
  const float* known_normalizers;

  // Results. Any may be absent.
  float* losses;       // [N]
  float* normalizers;  // [N, 2]
  AnyFloats x_grad;    // [N, D]
  float* weight_grad;  // [C, D]
  float* bias_grad;    // [C]
  float* target_grad;  // [N], with negatives: the gradient of each target's logit

  bool needs_second_pass() const { return x_grad || weight_grad || bias_grad; }
};

// How threads share the work. They form teams. Each team takes a partition of the items, a block at
// a time, and sums the table's gradient in a copy of its own. Within a team, each member takes a
// share of the classes, a tile at a time. The plan depends only on the shapes and the thread count,
// so results repeat.
struct Plan {
  Plan(const Problem& problem, int threads);

  int teams = 1, members = 1;
  int64_t block = kWidth;  // items; whole vectors
  int64_t tile;            // classes
  int64_t kept_tiles = 0;  // of each member, whose exponentials are kept for the second pass

  int threads() const { return teams * members; }
};

// Writes the results of the items that are not ignored, of which there must be some, and returns
// the sum of their losses.
double run(const Problem& problem, int threads);

}  // namespace padless::linear_cross_entropy
