#include <limits>

#include "linear_cross_entropy/memory.h"

namespace padless::linear_cross_entropy {
namespace {

// All threads together. The kept exponentials take what the rest leaves.
constexpr int64_t kMostFloats = (int64_t{12} << 20) / sizeof(float);

// Larger blocks and tiles gain nothing, as the cost of starting a product is spread thinly enough.
constexpr int64_t kLargestBlock = 192, kLargestTile = 16 * kTileRows;

// In cycles, roughly.
constexpr double kExponential = 8, kBarrier = 600, kWakingAThread = 4000;

int64_t tiles_of_a_member(const Problem& p, const Plan& plan) {
  return ceil_div(ceil_div(p.classes, plan.members), plan.tile);
}

double cycles(const Problem& p, const Plan& plan) {
  const double width = p.width, classes = ceil_div(p.classes, plan.members);
  const int64_t items = ceil_div(p.counted, plan.teams), blocks = ceil_div(items, plan.block);
  const double product = width / 2 + 3, logits = product + kExponential;  // of one vector
  double per_vector = logits + product * (bool(p.x_grad) + bool(p.weight_grad));
  if (p.needs_second_pass() && !p.known_normalizers && p.classes) {
    per_vector += logits * (1 - double(plan.kept_tiles) / tiles_of_a_member(p, plan));
  }
  // Each block reads the table and its gradient once more.
  const double per_block = classes * (width + 8) * (p.needs_second_pass() ? 1.5 : 0.5) +
                           (plan.members > 1 ? 3 * kBarrier + plan.block * (width + 8) : 0);
  const double summing_teams = plan.teams > 1 && p.weight_grad ? classes * width : 0;
  return ceil_div(items, kWidth) * classes * per_vector + items * (width + 32) / plan.members +
         blocks * per_block + summing_teams + (plan.threads() > 1) * kWakingAThread +
         plan.threads() * kBarrier;
}

}  // namespace

Plan::Plan(const Problem& p, int threads) {
  // Every thread copies a tile of the table. Together those get at most a third of the memory.
  const int64_t room =
      std::min(kMostFloats / 3 / threads / p.width, round_up(p.classes, kTileRows));
  tile = std::clamp<int64_t>(room / kTileRows * kTileRows, kTileRows, kLargestTile);
  const int64_t step = std::min(kPanel, 16);
  double least = std::numeric_limits<double>::infinity();
  Plan tried = *this;
  auto consider = [&] {
    tried.kept_tiles = 0;
    const int64_t spare = kMostFloats - memory_for(p, tried);
    if (spare < 0) return;
    if (p.needs_second_pass() && !p.known_normalizers) {
      tried.kept_tiles = std::min(tiles_of_a_member(p, tried),
                                  spare / (tried.threads() * (tile + 1) * tried.block));
    }
    if (const double cost = cycles(p, tried); cost < least) least = cost, *this = tried;
  };
  // Fewer threads win on small problems, and where the memory does not reach for all.
  for (int used = threads; used >= 1; used = used * 2 / 3) {
    for (int team_count = 1; team_count <= std::min<int64_t>(used, p.counted); ++team_count) {
      tried.teams = team_count, tried.members = used / team_count;
      if (used / tried.members != team_count) continue;  // more teams of this size would fit
      const int64_t items = round_up(ceil_div(p.counted, team_count), step);
      for (tried.block = step; tried.block <= std::min(kLargestBlock, items); tried.block += step) {
        consider();
      }
    }
  }
}

}  // namespace padless::linear_cross_entropy
