#include "attention/plan.h"

namespace padless::attention {
namespace {

constexpr int kTasksPerThread = 32;

// `Tasks` counts work in elements of a table, of which a core reads about this many in a cycle.
constexpr double kElementsPerCycle = 3;

// Roughly the cycles of one head of a row, forward.
double cost_of(const Problem& problem, const Row& row) {
  const Range middle = problem.keys_for(row, {row.queries / 2, row.queries / 2 + kPanel / 2});
  const double pairs = double(round_up(row.queries, kWidth)) * std::max<int64_t>(middle.size(), 0);
  const double width = problem.q.padded_width() + problem.v.padded_width();
  return pairs * (width + 16) / (2 * kWidth) + (row.queries + row.keys) * width / 4 + 200;
}

int64_t units_per_row(const Problem& problem, Pass pass) {
  return pass == Pass::kBackward ? problem.kv_heads : problem.heads;
}

double cost_of_unit(const Problem& problem, Pass pass, const Row& row) {
  return cost_of(problem, row) * (pass == Pass::kBackward ? 2.5 * problem.group() : 1);
}

double total_cost(const Problem& problem, Pass pass) {
  double total = 0;
  for (const Row& row : problem.rows) total += cost_of_unit(problem, pass, row);
  return total * units_per_row(problem, pass);
}

int64_t as_work(double cycles) { return std::min(cycles * kElementsPerCycle, 0x1p62); }

}  // namespace

Plan::Plan(const Problem& problem, Pass pass, int64_t block, int threads)
    : Plan(problem, pass, block, threads, total_cost(problem, pass)) {}

Plan::Plan(const Problem& problem, Pass pass, int64_t block, int threads, double cycles)
    : threads_(Tasks::threads_for(as_work(cycles), threads)), queue_(as_work(cycles), threads) {
  const bool backward = pass == Pass::kBackward;
  const double share = threads_ > 1 ? cycles / (threads_ * kTasksPerThread) : cycles;
  double room = 0;  // in the last task
  int64_t unit = 0;
  for (const Row& row : problem.rows) {
    most_queries_ = std::max(most_queries_, round_up(std::min(row.queries, block), kPanel));
    longest_ = std::max(longest_, row.keys);
    const double cost = cost_of_unit(problem, pass, row);
    // Backward's parts divide the keys too, and meet once for each part, so they are few.
    const int64_t length = backward ? std::min(row.queries, row.keys) : row.queries;
    const bool divided = cost > 3 * share && length > kBlockStep;
    for (const int64_t end = unit + units_per_row(problem, pass); unit < end; ++unit) {
      if (divided) {
        const int64_t wanted = backward ? threads_ : cost / share;
        const int64_t small = std::min(block, round_up(ceil_div(length, 2 * wanted), kBlockStep));
        const int64_t parts = std::min(wanted, ceil_div(length, small));
        for (int64_t part = parts; part--;) {
          tasks_.push_back({{unit, unit + 1}, small, part, parts, row.keys});
        }
        most_parts_ = std::max(most_parts_, parts);
        room = 0;
        continue;
      }
      if (room <= 0) {
        tasks_.push_back({{unit, unit}, block, 0, 1, 0});
        room = share;
      }
      Task& task = tasks_.back();
      task.units.end = unit + 1;
      task.longest = std::max(task.longest, row.keys);
      room -= cost;
    }
  }
  for (size_t i = 0; i < tasks_.size(); ++i) queue_.add(i, 1, [](int64_t) { return 0; });
}

}  // namespace padless::attention
