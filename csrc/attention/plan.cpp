#include "attention/plan.h"

namespace padless::attention {
namespace {

constexpr double kCyclesPerThread = 20000;  // that make it worth waking
constexpr int kTasksPerThread = 16;

// Roughly the cycles of one head of a row, forward.
double cost_of(const Problem& problem, const Row& row) {
  const Range middle = problem.keys_for(row, {row.queries / 2, row.queries / 2 + kPanel / 2});
  const double pairs = double(round_up(row.queries, kWidth)) * std::max<int64_t>(middle.size(), 0);
  const double width = problem.q.padded_width() + problem.v.padded_width();
  return pairs * (width + 16) / (2 * kWidth) + (row.queries + row.keys) * width / 4 + 200;
}

}  // namespace

Plan::Plan(const Problem& problem, Pass pass, int64_t block, int threads) {
  const bool backward = pass == Pass::kBackward;
  const int64_t heads = backward ? problem.kv_heads : problem.heads;
  const double factor = backward ? 2.5 * problem.group() : 1;
  double total = 0;
  for (const Row& row : problem.rows) {
    total += factor * heads * cost_of(problem, row);
    most_queries_ = std::max(most_queries_, round_up(std::min(row.queries, block), kPanel));
    longest_ = std::max(longest_, row.keys);
  }
  threads_ = std::clamp<double>(total / kCyclesPerThread, 1, std::max(threads, 1));
  const double share = total / (threads_ * kTasksPerThread);

  Task open{{0, 0}, block, 0, 1, 0, 0};
  auto close = [&](int64_t next) {
    if (!open.units.empty()) tasks_.push_back(open);
    open = {{next, next}, block, 0, 1, 0, 0};
  };
  for (const Row& row : problem.rows) {
    const double cost = factor * cost_of(problem, row);
    // Backward's parts divide the keys too, and meet once for each part, so they are few.
    const int64_t length = backward ? std::min(row.queries, row.keys) : row.queries;
    const bool divided = threads_ > 1 && cost > 2 * share && length > kBlockStep;
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t unit = open.units.end++;
      if (!divided) {
        open.longest = std::max(open.longest, row.keys);
        if ((open.cost += cost) >= share) close(unit + 1);
        continue;
      }
      open.units.end = unit;
      close(unit + 1);
      const int64_t wanted = backward ? threads_ : cost / share;
      const int64_t small = std::min(block, round_up(ceil_div(length, 2 * wanted), kBlockStep));
      const int64_t parts = std::min(wanted, ceil_div(length, small));
      for (int64_t part = parts; part--;) {
        tasks_.push_back({{unit, unit + 1}, small, part, parts, row.keys, cost / parts});
      }
      most_parts_ = std::max(most_parts_, parts);
    }
  }
  close(0);
  if (threads_ > 1) {
    std::stable_sort(tasks_.begin(), tasks_.end(),
                     [](const Task& a, const Task& b) { return a.cost > b.cost; });
  }
}

}  // namespace padless::attention
