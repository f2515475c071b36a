// For each block of items there are two passes over the classes. The first makes the logits, a tile
// at a time, and each item's softmax normalizer. The second turns the exponentials into the logits'
// gradient, and multiplies that into the gradients of x and of the table. As many exponentials as
// memory allows are kept from the first pass, which makes three products in all. The rest are made
// again, which makes four.
//
// A tile is [classes, items]. With the items along the vector lanes the softmax needs no sums
// across lanes, and the table is the left operand, which needs no packing.
#include <cmath>
#include <limits>
#include <vector>

#include "core/activations.h"
#include "core/parallel.h"
#include "core/share.h"
#include "linear_cross_entropy/memory.h"

namespace padless::linear_cross_entropy {
namespace {

// A running maximum starts here, so that a logit of minus infinity less the maximum is not NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kMasked = -std::numeric_limits<float>::infinity();

PADLESS_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

PADLESS_INLINE Floats unless_equal(const uint32_t* ids, uint32_t id, Floats values, float fill) {
  return load_lanes<Words>(ids, kWidth) == id ? splat(fill) : values;
}

// c = a b, or c += a b. The rows are split between prefetching one thing and the other.
void multiply_and_fetch(int64_t rows, int64_t columns, int64_t depth, Left a, Right b,
                        Matrix<float> c, bool add, Upcoming one, Upcoming other) {
  const int64_t share = rows * one.bytes / std::max<int64_t>(one.bytes + other.bytes, 1);
  const int64_t split = std::min(rows, round_up(share, kTileRows));
  const Matrix<float> rest = c.from(split, 0), none;
  multiply(split, columns, depth, a, b, c, add ? c : none, false, one);
  a.data += split * a.row;
  multiply(rows - split, columns, depth, a, b, rest, add ? rest : none, false, other);
}

// sums = sums * rescale + more
PADLESS_INLINE void accumulate(double* sums, Floats more, Floats rescale = splat(1.f)) {
  for (int lane = 0; lane < kWidth; ++lane) sums[lane] = sums[lane] * rescale[lane] + more[lane];
}

class Worker {
 public:
  Worker(const Problem& problem, const Plan& plan, int member, const TeamMemory& team,
         const MemberMemory* members, TableGradient gradient, Barrier& barrier)
      : p_(problem),
        plan_(plan),
        team_(team),
        members_(members),
        my_(members[member]),
        gradient_(gradient),
        barrier_(barrier),
        begin_(p_.classes * member / plan.members),
        end_(p_.classes * (member + 1) / plan.members),
        slots_(plan.block, member, plan.members) {}

  // Takes the next `count` items that are not ignored, from item `next` on.
  double run(int64_t next, int64_t count) {
    for (int64_t done = 0; done < count; done += plan_.block) {
      next = load_block(next, std::min(plan_.block, count - done));
      barrier_.wait(plan_.members);
      if (!p_.known_normalizers) {
        first_pass();
        barrier_.wait(plan_.members);
        merge_totals();
      }
      find_factors();
      if (p_.needs_second_pass()) second_pass(done == 0);
      barrier_.wait(plan_.members);
      finish_block();
    }
    return loss_;
  }

 private:
  int64_t load_block(int64_t next, int64_t most) {
    for (count_ = 0; count_ < most && next < p_.items; ++next) {
      const int64_t target = p_.targets[next];
      my_.items[count_] = next, my_.targets[count_] = target;
      count_ += target != p_.ignore_index;
    }
    padded_ = round_up(count_, kWidth);
    std::fill(my_.targets + count_, my_.targets + padded_, 0);

    const int64_t last = std::min(slots_.end, count_), width = p_.width;
    for (int64_t i = slots_.begin; i < last; ++i) {
      if (p_.sampled) fetch_row(my_.targets[i]);
      p_.x.read(my_.items[i] * width, width, team_.x[i]);
    }
    for (int64_t i = slots_.begin; i < last; i += kWidth) {
      pack_transposed(team_.x.from(i, 0), last - i, width, team_.x_transposed, i);
      store(team_.target_logits + i, Floats{});
    }
    for (int64_t i = slots_.begin; p_.sampled && i < last; ++i) {
      p_.weight.read(my_.targets[i] * width, width, my_.rows[0]);
      team_.target_logits[i] = dot(team_.x[i], my_.rows[0], width) + offset(my_.targets[i]);
    }
    return next;
  }

  void first_pass() {
    const Totals& own = my_.own;
    std::fill_n(own.largest, padded_, kLowest);
    for (double* sums : {own.exponentials, own.logits, own.classes}) std::fill_n(sums, padded_, 0);
    for (int64_t c = begin_; c < end_; c += plan_.tile) {
      const int64_t n = std::min(plan_.tile, end_ - c);
      const bool in_place = !p_.sampled && p_.weight.floats() && n % kTileRows == 0;
      if (!in_place) copy_rows(c, n);
      make_logits(c, n,
                  in_place ? Matrix<const float>{p_.weight.floats() + c * p_.width, p_.width}
                           : Matrix<const float>(my_.rows));
      for_targets(c, n, [&](int64_t i, float& logit) { team_.target_logits[i] = logit; });
      if (p_.smoothing) sum_logits(n);
      exponentiate(n, kept(c));
    }
  }

  void sum_logits(int64_t n) {
    for (int64_t i = 0; i < padded_; i += kWidth) {
      Floats sum{}, classes{};
      for (int64_t r = 0; r < n; ++r) {
        sum += unless_hidden(r, i, load(my_.tile[r] + i), 0);
        classes += unless_hidden(r, i, splat(1.f), 0);
      }
      accumulate(my_.own.logits + i, sum);
      accumulate(my_.own.classes + i, classes);
    }
  }

  void exponentiate(int64_t n, float* keep) {
    const Matrix<float> tile = my_.tile;
    for (int64_t i = 0; i < padded_; i += kWidth) {
      const Floats before = load(my_.own.largest + i);
      Floats largest = before, other = before, sum{};
      for (int64_t r = 0; r < (n + 1) / 2; ++r) {
        largest = larger(load(tile[r] + i), largest);
        other = larger(load(tile[n - 1 - r] + i), other);
      }
      largest = larger(largest, other);
      const Matrix<float> to = keep ? Matrix<float>{keep + kWidth, kWidth} : tile.from(0, i);
      for (int64_t r = 0; r < n; ++r) {
        const Floats e = exp_nonpositive(load(tile[r] + i) - largest);
        store(to[r], e);
        sum += e;
      }
      store(my_.own.largest + i, largest);
      accumulate(my_.own.exponentials + i, sum, exp_nonpositive(before - largest));
      if (keep) store(keep, largest), keep += (n + 1) * kWidth;
    }
  }

  // Every member works out the same totals for itself, which saves a barrier.
  void merge_totals() {
    const Totals& all = my_.all;
    for (int64_t i = 0; i < padded_; i += kWidth) {
      const Floats target = p_.sampled ? load(team_.target_logits + i) : splat(kMasked);
      Floats largest = larger(target, splat(kLowest));
      for (int m = 0; m < plan_.members; ++m) {
        largest = larger(load(members_[m].own.largest + i), largest);
      }
      store(all.largest + i, largest);
      const Floats at_target = exp_nonpositive(target - largest);
      for (int lane = 0; lane < kWidth; ++lane) {
        all.exponentials[i + lane] = at_target[lane];
        all.logits[i + lane] = p_.sampled ? target[lane] : 0;
        all.classes[i + lane] = p_.sampled;
      }
      for (int m = 0; m < plan_.members; ++m) {
        const Totals& part = members_[m].own;
        const Floats rescale = exp_nonpositive(load(part.largest + i) - largest);
        for (int lane = 0; lane < kWidth; ++lane) {
          all.exponentials[i + lane] += part.exponentials[i + lane] * rescale[lane];
          all.logits[i + lane] += part.logits[i + lane];
          all.classes[i + lane] += part.classes[i + lane];
        }
      }
    }
  }

  void find_factors() {
    const Totals& all = my_.all;
    for (int64_t i = 0; i < count_; ++i) {
      if (const float* known = p_.known_normalizers) {
        all.largest[i] = known[2 * my_.items[i]];
        all.exponentials[i] = known[2 * my_.items[i] + 1];
        all.classes[i] = p_.table_rows;
      }
      const float scale = p_.upstream ? p_.scale * p_.upstream[my_.items[i]] : p_.scale;
      my_.scales[i] = scale;
      my_.factors[i] = scale / float(all.exponentials[i]);
      my_.uniform[i] = p_.smoothing ? scale * p_.smoothing / float(all.classes[i]) : 0;
    }
    for (float* each : {all.largest, my_.factors, my_.uniform}) {
      std::fill(each + count_, each + padded_, 0);
    }
  }

  void second_pass(bool first_block) {
    const int64_t width = p_.width, padded_width = round_up(width, kWidth);
    for (int64_t i = 0; p_.x_grad && i < count_; ++i) fill_row(my_.x_grad[i], 0, padded_width);
    for (int64_t c = begin_; c < end_; c += plan_.tile) {
      const int64_t n = std::min(plan_.tile, end_ - c);
      const float* keep = kept(c);
      if (p_.x_grad || !keep) copy_rows(c, n);
      keep ? describe_classes(c, n) : make_logits(c, n, my_.rows);
      differentiate(n, keep);
      for_targets(c, n, [&](int64_t i, float& g) { g -= my_.scales[i] * (1 - p_.smoothing); });

      float* const sums = gradient_.weight ? gradient_.weight + c * width : nullptr;
      if (p_.x_grad) {
        multiply(count_, padded_width, n, Left::columns(my_.tile), Right::rows(my_.rows),
                 my_.x_grad, my_.x_grad, false,
                 sums ? Upcoming{sums, n * width * int64_t(sizeof(float))} : kept_after(c));
      }
      if (sums) add_weight_gradient(c, n, {sums, width}, first_block);
      for (int64_t r = 0; gradient_.bias && r < n; ++r) {
        Floats sum{};
        for_vectors<float>(0, count_,
                           [&](int64_t i, auto lanes) { sum += load(my_.tile[r] + i, lanes); });
        gradient_.bias[c + r] = sum_lanes(sum) + (first_block ? 0 : gradient_.bias[c + r]);
      }
    }
  }

  // Fills the tile with the gradient of its logits, but for the term at each target.
  void differentiate(int64_t n, const float* keep) {
    const Matrix<float> tile = my_.tile;
    for (int64_t i = 0; i < padded_; i += kWidth) {
      const Floats largest = load(my_.all.largest + i), uniform = load(my_.uniform + i);
      Floats factor = load(my_.factors + i);
      if (keep) {
        factor *= exp_nonpositive(load(keep) - largest);
        keep += kWidth;
        for (int64_t r = 0; r < n; ++r, keep += kWidth) {
          store(tile[r] + i, load(keep) * factor - uniform);
        }
      } else {
        for (int64_t r = 0; r < n; ++r) {
          store(tile[r] + i, exp_nonpositive(load(tile[r] + i) - largest) * factor - uniform);
        }
      }
      for (int64_t r = 0; p_.sampled && p_.smoothing && r < n; ++r) {
        store(tile[r] + i, unless_hidden(r, i, load(tile[r] + i), 0));
      }
    }
  }

  void add_weight_gradient(int64_t c, int64_t n, Matrix<float> sums, bool first_block) {
    const int64_t whole = p_.width / kWidth * kWidth, rest = p_.width - whole;
    const Left left = Left::rows(my_.tile);
    multiply_and_fetch(n, whole, count_, left, Right::rows(team_.x), sums, !first_block,
                       kept_after(c), rows_after(c));
    if (!rest) return;
    multiply(n, kWidth, count_, left, Right::rows(team_.x.from(0, whole)), {my_.tails, kWidth}, {});
    for (int64_t r = 0; r < n; ++r) {
      const Floats before = first_block ? Floats{} : load(sums[r] + whole, rest);
      store(sums[r] + whole, before + load(my_.tails + r * kWidth), rest);
    }
  }

  void finish_block() {
    const Totals& all = my_.all;
    const int64_t width = p_.width;
    for (int64_t i = slots_.begin; i < std::min(slots_.end, count_); ++i) {
      const int64_t item = my_.items[i];
      const float largest = all.largest[i], target = team_.target_logits[i];
      if (!p_.known_normalizers) {
        // Either term may be infinite, so one of no weight is left out.
        double loss = std::log(all.exponentials[i]);
        if (p_.smoothing < 1) loss += (1.0 - p_.smoothing) * (double(largest) - target);
        if (p_.smoothing > 0) loss += p_.smoothing * (largest - all.logits[i] / all.classes[i]);
        loss_ += loss;
        if (p_.losses) p_.losses[item] = loss;
      }
      if (p_.normalizers) {
        p_.normalizers[2 * item] = largest, p_.normalizers[2 * item + 1] = all.exponentials[i];
      }
      float at_target = 0;
      if (p_.sampled) {
        at_target = exp_nonpositive(splat(target - largest))[0] * my_.factors[i] - my_.uniform[i] -
                    my_.scales[i] * (1 - p_.smoothing);
        if (p_.target_grad) p_.target_grad[item] = at_target;
      }
      if (!p_.x_grad) continue;
      float* const row = my_.rows[0];
      if (p_.sampled) p_.weight.read(my_.targets[i] * width, width, row);
      for (int64_t d = 0; d < width; d += kWidth) {
        Floats sum = p_.sampled ? load(row + d) * at_target : Floats{};
        for (int m = 0; m < plan_.members; ++m) sum += load(members_[m].x_grad[i] + d);
        store(row + d, sum);
      }
      p_.x_grad.write(item * width, width, row);
    }
  }

  // In what follows, a tile is the classes [c, c + n).

  void make_logits(int64_t c, int64_t n, Matrix<const float> rows) {
    const Matrix<float> tile = my_.tile;
    // `multiply` sums in another order in register tiles that are not full. A logit must not depend
    // on its place, or a large one would no longer match the normalizer from an earlier call.
    multiply_and_fetch(round_up(n, kTileRows), padded_, p_.width, Left::rows(rows),
                       Right::packed(team_.x_transposed, p_.width), tile, false, kept_span(c),
                       rows_after(c));
    if (!p_.bias && !p_.log_q && !p_.sampled) return;
    describe_classes(c, n);
    const uint32_t* const targets = p_.sampled ? my_.targets : nullptr;
    for (int64_t r = 0, padded = padded_; r < n; ++r) {
      const uint32_t row = id(c + r);
      const float added = offset(row);
      for (int64_t i = 0; i < padded; i += kWidth) {
        const Floats logits = load(tile[r] + i) + added;
        store(tile[r] + i, targets ? unless_equal(targets + i, row, logits, kMasked) : logits);
      }
    }
  }

  void describe_classes(int64_t c, int64_t n) {
    if (p_.sampled) std::copy_n(p_.negatives + c, n, my_.ids);
  }

  // `values`, with `fill` for those of the items from i on whose target hides the tile's class r.
  PADLESS_INLINE Floats unless_hidden(int64_t r, int64_t i, Floats values, float fill) const {
    return p_.sampled ? unless_equal(my_.targets + i, my_.ids[r], values, fill) : values;
  }

  // Calls body(i, element) for each item whose target has an element in the tile.
  template <class Body>
  void for_targets(int64_t c, int64_t n, Body body) {
    const uint32_t first = p_.first + c;
    for (int64_t i = 0, count = p_.sampled ? 0 : count_; i < count; ++i) {
      if (const uint32_t r = my_.targets[i] - first; r < n) body(i, my_.tile[r][i]);
    }
  }

  void copy_rows(int64_t c, int64_t n) {
    for (int64_t r = 0; r < n; ++r) {
      if (p_.sampled && c + r + kRowsAhead < end_) fetch_row(id(c + r + kRowsAhead));
      p_.weight.read(id(c + r) * p_.width, p_.width, my_.rows[r]);
    }
    for (int64_t r = n; r % kTileRows; ++r) fill_row(my_.rows[r], 0, p_.width);
  }

  void fetch_row(int64_t id) const {
    const Upcoming row = p_.weight.span(id * p_.width, p_.width);
    prefetch_row(static_cast<const char*>(row.data), row.bytes);
  }

  Upcoming rows_after(int64_t c) const {
    if (p_.sampled) return {};
    const int64_t next = c + plan_.tile < end_ ? c + plan_.tile : begin_;
    return p_.weight.span(id(next) * p_.width, std::min(plan_.tile, end_ - next) * p_.width);
  }

  Upcoming kept_span(int64_t c) const {
    const float* keep = kept(c);
    return {keep, keep ? (plan_.tile + 1) * padded_ * int64_t(sizeof(float)) : 0};
  }

  Upcoming kept_after(int64_t c) const { return kept_span(c + plan_.tile); }

  float* kept(int64_t c) const {
    const int64_t index = (c - begin_) / plan_.tile;
    return index < plan_.kept_tiles ? my_.kept + index * (plan_.tile + 1) * padded_ : nullptr;
  }

  int64_t id(int64_t c) const { return p_.sampled ? p_.negatives[c] : p_.first + c; }

  float offset(int64_t id) const {
    return (p_.bias ? p_.bias[id] : 0) - (p_.log_q ? p_.log_q[id] : 0);
  }

  const Problem p_;
  const Plan plan_;
  const TeamMemory team_;
  const MemberMemory* const members_;
  const MemberMemory my_;
  const TableGradient gradient_;
  Barrier& barrier_;
  const int64_t begin_, end_;  // this member's classes
  const Share slots_;          // the items of a block that this member loads and finishes
  int64_t count_ = 0, padded_ = 0;
  double loss_ = 0;
};

// Adds part `part` of `parts` of `from` to `to`.
void add_share(float* to, const float* from, int64_t size, int part, int parts) {
  const Share share(to ? size : 0, part, parts);
  for_vectors<float>(share.begin, share.end, [=](int64_t i, auto lanes) {
    store(to + i, load(to + i, lanes) + load(from + i, lanes), lanes);
  });
}

}  // namespace

double run(const Problem& p, int threads) {
  const Plan plan(p, threads);
  const Scratch scratch(memory_for(p, plan) * sizeof(float));
  Arena arena(scratch.as<float>());
  std::vector<TeamMemory> teams;
  std::vector<TableGradient> gradients;
  std::vector<MemberMemory> members;
  std::vector<int64_t> starts;
  auto counted_before = [&](int team) { return p.counted * team / plan.teams; };
  for (int64_t t = 0, item = 0, seen = 0; t < plan.teams; ++t) {
    teams.emplace_back(arena, p, plan);
    gradients.emplace_back(arena, p, t == 0);
    for (int m = 0; m < plan.members; ++m) members.emplace_back(arena, p, plan);
    while (seen < counted_before(t) && item < p.items) seen += p.targets[item++] != p.ignore_index;
    starts.push_back(item);
  }
  std::vector<Barrier> barriers(plan.teams + 1);
  std::vector<double> losses(plan.threads());

  int given = 0;
  parallel(plan.threads(), [&](int thread, int count) {
    if (thread == 0) given = count;
    if (count != plan.threads()) return;
    const FlushDenormals flush;
    const int t = thread / plan.members;
    Worker worker(p, plan, thread % plan.members, teams[t], &members[t * plan.members],
                  gradients[t], barriers[t]);
    losses[thread] = worker.run(starts[t], counted_before(t + 1) - counted_before(t));
    if (plan.teams > 1) barriers.back().wait(count);
    for (int other = 1; other < plan.teams; ++other) {
      add_share(p.weight_grad, gradients[other].weight, p.classes * p.width, thread, count);
      add_share(p.bias_grad, gradients[other].bias, p.classes, thread, count);
    }
  });
  // OpenMP may give fewer threads than were asked for, and those would wait for ever for the rest.
  if (given != plan.threads()) return run(p, given);
  double loss = 0;
  for (double part : losses) loss += part;
  return loss;
}

}  // namespace padless::linear_cross_entropy
