// The division of a batch among threads, by the pairs of a query and a key that it holds.
//
// A unit is one head of one row. A task is a run of small units, or a part of a large one. Tasks
// depend only on the batch and the thread count, and no two that run together write the same
// memory, so results do not depend on which thread takes which.
#pragma once

#include "attention/attention.h"
#include "core/rows.h"

namespace padless::attention {

struct Task {
  Range units;    // unit u is head u % heads of row u / heads
  int64_t block;  // the queries, or keys, that are taken at once
  int64_t part;   // its blocks are those whose number is `part`, modulo `parts`
  int64_t parts;
  int64_t longest;  // the most keys in any of its rows

  // Calls body(row, head, next) for each unit. `next` is the row after, or null.
  template <class Body>
  void for_units(const std::vector<Row>& rows, int64_t heads, Body body) const {
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Row* row = &rows[unit / heads];
      body(*row, unit % heads, row < &rows.back() && parts == 1 ? row + 1 : nullptr);
    }
  }
};

// A block is a multiple of this, so that it starts a panel in every build.
constexpr int64_t kBlockStep = 64;

enum class Pass { kForward, kBackward };

class Plan {
 public:
  // Forward has a unit for each head of q, and backward one for each head of k.
  Plan(const Problem& problem, Pass pass, int64_t block, int threads);

  const std::vector<Task>& tasks() const { return tasks_; }
  int threads() const { return threads_; }
  int64_t most_parts() const { return most_parts_; }
  // The most queries in a block, as whole panels, and the most keys in a row.
  int64_t most_queries() const { return most_queries_; }
  int64_t longest() const { return longest_; }

  // Calls body(thread, index of a task) for each task. A thread mostly takes neighbouring ones.
  template <class Body>
  void run(Body body) const {
    queue_.run([&](int thread, size_t index, int64_t, int64_t) { body(thread, index); });
  }

 private:
  Plan(const Problem& problem, Pass pass, int64_t block, int threads, double cycles);

  int threads_;
  Tasks queue_;
  std::vector<Task> tasks_;
  int64_t most_parts_ = 1, most_queries_ = 0, longest_ = 0;
};

}  // namespace padless::attention
