// For a block of queries, the keys pass by a block at a time. Each query keeps its greatest score
// so far, and its sums are rescaled when that rises: the online softmax (Milakov and Gimelshein,
// 2018). A panel of queries takes only the keys that one of them sees.
#include <cmath>

#include "attention/plan.h"
#include "attention/scores.h"

namespace padless::attention {
namespace {

constexpr int64_t kKeyBlock = 256;

// As many queries as stay in the L2 cache with their results, to share the copy of the keys.
int64_t query_block(const Problem& problem) {
  return std::clamp(round_up(32768 / problem.widest(), kBlockStep), kBlockStep, 8 * kBlockStep);
}

class alignas(kCacheLine) Forward {
 public:
  Forward(Arena& arena, const Problem& problem, int64_t queries, int64_t keys)
      : problem_(problem),
        scores_(problem, arena, queries, keys),
        k_(arena.take(keys, problem.q.width())),
        v_(arena.take(keys, problem.v.width())),
        sums_(arena.take(queries, problem.widest())),
        weights_{arena.take(keys * kPanel), kPanel},
        packed_q_(arena.take(queries * problem.q.width())),
        greatest_(arena.take(queries)),
        totals_(arena.take(queries)) {}

  // Has a share of the `next` row fetched during a head of the `current` one.
  void expect(const Row& next, const Row& current, int64_t head, const Heads& out) {
    const int64_t heads = problem_.heads, kv_heads = problem_.kv_heads;
    const Range queries = prefetched(next.queries, head, heads);
    const Range keys = prefetched(next.keys, head, heads);
    ahead_.start({problem_.q.runs(next.first_query, queries, 0, heads),
                  problem_.k.runs(next.first_key, keys, 0, kv_heads),
                  problem_.v.runs(next.first_key, keys, 0, kv_heads),
                  out.runs(next.first_query, queries, 0, heads)},
                 kStepsPerPanel * ceil_div(current.queries, kPanel));
  }

  void run(const Row& row, int64_t head, Range queries, const Heads& out, float* log_sums) {
    const int64_t first = row.first_query + queries.begin, count = queries.size();
    problem_.q.read(first, count, head, sums_, problem_.scale);
    pack_columns(sums_, count, problem_.q.width(), packed_q_);
    for (int64_t i = 0; i < count; i += kWidth) {
      store(greatest_ + i, splat(std::numeric_limits<float>::lowest()));
      store(totals_ + i, Floats{});
    }

    const Range seen = problem_.keys_for(row, queries);
    for (int64_t j = seen.begin; j < seen.end; j += kKeyBlock) {
      add_tile(row, head, queries, seen.part(j, kKeyBlock));
    }

    if (log_sums) {
      float* to = log_sums + head * problem_.query_items + first;
      for (int64_t i = 0; i < count; ++i) {
        to[i] = totals_[i] == 0 ? kInfinity : greatest_[i] + std::log(totals_[i]);
      }
    }
    for (int64_t i = 0; i < count; i += kWidth) {
      const Floats total = load(totals_ + i);
      store(totals_ + i, total == 0 ? Floats{} : problem_.kept_scale / total);
    }
    out.write(first, count, head, sums_, totals_);
  }

 private:
  static constexpr int kStepsPerPanel = 3;  // of the prefetcher

  void add_tile(const Row& row, int64_t head, Range queries, Range keys) {
    const int64_t kv_head = head / problem_.group(), columns = problem_.v.padded_width();
    const bool reread = queries.size() > kFewQueries;
    const auto k = problem_.k.view(row.first_key + keys.begin, keys.size(), kv_head, k_, reread);
    const auto v = problem_.v.view(row.first_key + keys.begin, keys.size(), kv_head, v_, reread);
    if (row.keys > kPrefetchedItems) {
      const Range next = problem_.keys_for(row, queries).part(keys.end, kKeyBlock);
      ahead_.start({problem_.k.runs(row.first_key, next, kv_head, 1),
                    problem_.v.runs(row.first_key, next, kv_head, 1)},
                   kStepsPerPanel * ceil_div(queries.size(), kPanel));
    }
    scores_.begin_tile(row, head, queries, keys);
    for (int64_t i = 0; i < queries.size(); i += kPanel) {
      const Range some = queries.part(queries.begin + i, kPanel);
      const Range seen = problem_.keys_for(row, some);
      const Panel panel{row, head, some, seen.within(keys), weights_};
      if (panel.keys.empty()) continue;
      const int64_t j = panel.keys.begin - keys.begin;
      const bool begun = seen.begin < keys.begin;
      ahead_.step();
      scores_.compute(panel, k.from(j, 0), packed_q_ + i * problem_.q.width());
      ahead_.step();
      problem_.silu ? silu(panel, i) : softmax(panel, i, begun);
      if (problem_.cutoff) {
        scores_.draw(panel);
        scores_.drop(panel, weights_);
      }
      const Matrix<float> sums = sums_.from(i, 0);
      ahead_.step();
      multiply(some.size(), columns, panel.keys.size(), Left::columns(weights_),
               Right::rows(v.from(j, 0)), sums, begun ? sums : Matrix<float>{});
    }
  }

  // Turns the scores of the block's queries from `first` on into weights.
  void softmax(const Panel& panel, int64_t first, bool begun) {
    const int64_t count = panel.keys.size(), lanes = panel.lanes();
    const int64_t columns = problem_.v.padded_width();
    auto greater = [](Floats a, Floats b) { return a > b ? a : b; };
    for (int64_t i = 0; i < lanes; i += kWidth) {
      float* const scores = weights_.data + i;
      const int64_t at = first + i;
      const Floats before = load(greatest_ + at);
      Floats even = before, odd = load(scores + (count - 1) * kPanel);
      for (int64_t j = 0; j + 1 < count; j += 2) {
        even = greater(load(scores + j * kPanel), even);
        odd = greater(load(scores + (j + 1) * kPanel), odd);
      }
      const Floats greatest = greater(odd, even);
      Floats total{};
      for (int64_t j = 0; j < count; ++j) {
        const Floats weight = exp_nonpositive(load(scores + j * kPanel) - greatest);
        store(scores + j * kPanel, weight);
        total += weight;
      }
      if (begun) {
        const Floats shrink = exp_nonpositive(before - greatest);
        total += load(totals_ + at) * shrink;
        for (int64_t n = 0; n < std::min<int64_t>(kWidth, panel.queries.size() - i); ++n) {
          if (shrink[n] == 1) continue;
          float* sum = sums_[at + n];
          for (int64_t d = 0; d < columns; d += kWidth) store(sum + d, load(sum + d) * shrink[n]);
        }
      }
      store(greatest_ + at, greatest);
      store(totals_ + at, total);
    }
  }

  // The total is 1 for a query that has seen a key, and stays 0 for the others.
  void silu(const Panel& panel, int64_t first) {
    const int64_t count = panel.keys.size(), lanes = panel.lanes();
    for (int64_t i = 0; i < lanes; i += kWidth) {
      float* const scores = weights_.data + i;
      Floats total = load(totals_ + first + i);
      for (int64_t j = 0; j < count; ++j) {
        const Floats score = load(scores + j * kPanel);
        const auto hidden = score == -kInfinity;
        store(scores + j * kPanel, hidden ? Floats{} : score * sigmoid(score));
        total = hidden ? total : splat(1.f);
      }
      store(totals_ + first + i, total);
    }
  }

  const Problem& problem_;
  Scores scores_;
  Prefetcher ahead_;
  Matrix<float> k_, v_, sums_, weights_;
  float *packed_q_, *greatest_, *totals_;
};

}  // namespace

void forward(const Problem& problem, const Heads& out, float* log_sums, int threads) {
  const Plan plan(problem, Pass::kForward, query_block(problem), threads);
  Workers<Forward> workers(plan.threads(), problem, plan.most_queries(),
                           std::min(plan.longest(), kKeyBlock));
  plan.run([&](int thread, size_t index) {
    const FlushDenormals flush;
    const Task& task = plan.tasks()[index];
    task.for_units(problem.rows, problem.heads, [&](const Row& row, int64_t head, const Row* next) {
      if (next) workers[thread].expect(*next, row, head, out);
      for (int64_t i = task.part * task.block; i < row.queries; i += task.parts * task.block) {
        workers[thread].run(row, head, Range{0, row.queries}.part(i, task.block), out, log_sums);
      }
    });
  });
}

}  // namespace padless::attention
