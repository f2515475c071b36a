// Each tile's weights P are made again from the saved log-sums, and give all three gradients:
//
//   dP = v dO^T      dS = P (dP - <dO, O>)      dv += P dO      dk += dS q      dq += dS^T k
//
// A row that is divided into n parts takes n rounds. In round r, part p has the query blocks
// p mod n and the key blocks p + r mod n. No two parts then add to the same gradient, so threads
// share a long row with neither atomics nor copies of its gradients.
#include "attention/plan.h"
#include "attention/scores.h"
#include "core/rows.h"

namespace padless::attention {
namespace {

// Where a tile is partly hidden, dk and dv take this many keys at once, with the queries that see
// any of them.
constexpr int64_t kKeyRun = 2 * kTileRows;

// Each tile reads its keys and adds to their gradients again, which costs more than outgrowing the
// L2 cache a little: 256 was 5% faster than 128.
int64_t block_size(const Problem& problem) {
  return problem.widest() <= 128 ? 4 * kBlockStep : 2 * kBlockStep;
}

// One head of a contiguous gradient, from the start of a row. It knows how far it has been written,
// so that the first sums are stored and need no zeros to be added to.
class Sums {
 public:
  Sums(float* data, int64_t first, int64_t heads, int64_t head, int64_t width)
      : rows_{data + (first * heads + head) * width, heads * width}, width_(width) {}

  Runs runs(Range items, int64_t heads) const {
    constexpr int64_t kBytes = sizeof(float);
    return {reinterpret_cast<const char*>(rows_[items.begin]), items.size(), rows_.stride * kBytes,
            heads * width_ * kBytes};
  }

  // Takes the items before `end` to hold sums, after `clear` or in a later round.
  void assume_written(int64_t end) { written_ = end; }

  void clear(Range items) const {
    for (int64_t i = items.begin; i < items.end; ++i) fill_row(rows_[i], 0, width_);
  }

  void clear_rest(int64_t end) {
    clear({written_, end});
    written_ = std::max(written_, end);
  }

  void add(Range items, Matrix<const float> from, float scale = 1) {
    clear_rest(items.begin);
    const int64_t width = width_;
    for (int64_t i = items.begin; i < items.end; ++i) {
      float* to = rows_[i];
      const float* part = from[i - items.begin];
      if (i >= written_) {
        copy_row(to, part, width, scale);
        continue;
      }
      for_vectors<float>(0, width, [&](int64_t d, auto lanes) {
        store(to + d, load(to + d, lanes) + load(part + d) * scale, lanes);
      });
    }
    written_ = std::max(written_, items.end);
  }

  // Adds a b, by way of `buffer` unless the width is whole vectors.
  void add_product(Range items, int64_t depth, Left a, Right b, Matrix<float> buffer) {
    if (width_ % kWidth) {
      multiply(items.size(), round_up(width_, kWidth), depth, a, b, buffer, {});
      return add(items, buffer);
    }
    const bool fresh = items.begin >= written_;
    clear_rest(fresh ? items.begin : items.end);
    const Matrix<float> to = rows_.from(items.begin, 0);
    multiply(items.size(), width_, depth, a, b, to, fresh ? Matrix<float>{} : to);
    written_ = std::max(written_, items.end);
  }

 private:
  Matrix<float> rows_;
  int64_t width_, written_ = 0;
};

struct Given {
  const Heads &out, &out_grad;
  const float* log_sums;
  const Gradients& gradients;
};

class alignas(kCacheLine) Backward {
 public:
  Backward(Arena& arena, const Problem& problem, const Given& given, int64_t queries, int64_t keys)
      : problem_(problem),
        given_(given),
        scores_(problem, arena, queries, keys),
        q_(arena.take(queries, problem.q.width())),
        out_grad_(arena.take(queries, problem.v.width())),
        q_grad_(arena.take(queries, problem.widest())),
        k_(arena.take(keys, problem.q.width())),
        v_(arena.take(keys, problem.v.width())),
        weights_(arena.take(keys, queries)),
        score_grads_(arena.take(keys, queries)),
        packed_q_(arena.take(queries * problem.q.width())),
        packed_out_grad_(arena.take(queries * problem.v.width())),
        log_sums_(arena.take(queries)),
        dots_(arena.take(queries)),
        by_distance_(arena.take(queries + keys + kWidth)) {}

  // Has a share of the `next` row fetched during a unit of the `current` one.
  void expect(const Row& next, const Row& current, int64_t kv_head) {
    const int64_t heads = problem_.heads, kv_heads = problem_.kv_heads;
    const Range queries = prefetched(next.queries, kv_head, kv_heads);
    const Range keys = prefetched(next.keys, kv_head, kv_heads);
    ahead_.start({problem_.q.runs(next.first_query, queries, 0, heads),
                  problem_.k.runs(next.first_key, keys, 0, kv_heads),
                  problem_.v.runs(next.first_key, keys, 0, kv_heads),
                  given_.out.runs(next.first_query, queries, 0, heads),
                  given_.out_grad.runs(next.first_query, queries, 0, heads),
                  q_sums(next, 0).runs(queries, heads), k_sums(next, 0).runs(keys, kv_heads),
                  v_sums(next, 0).runs(keys, kv_heads)},
                 kStepsPerPanel * ceil_div(current.queries, kPanel));
  }

  // One round of a task's part of a unit. `bias_sums` is the task's own, or null.
  void run(const Row& row, int64_t kv_head, const Task& task, int64_t round,
           Matrix<double> bias_sums) {
    const int64_t block = task.block, step = task.parts * block, group = problem_.group();
    const int64_t first_key = (task.part + round) % task.parts * block;
    Sums k_grad = k_sums(row, kv_head), v_grad = v_sums(row, kv_head);
    if (task.parts > 1) {
      for (Sums* sums : {&k_grad, &v_grad}) {
        for (int64_t j = first_key; round == 0 && j < row.keys; j += step) {
          sums->clear(Range{0, row.keys}.part(j, block));
        }
        sums->assume_written(row.keys);
      }
    }

    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      Sums q_grad = q_sums(row, head);
      for (int64_t i = task.part * block; i < row.queries; i += step) {
        const Range queries = Range{0, row.queries}.part(i, block);
        const Range seen = problem_.keys_for(row, queries);
        bool begun = false;
        for (int64_t j = seen.begin / step * step + first_key; j < seen.end; j += step) {
          const Range keys = seen.within({j, j + block});
          if (keys.empty()) continue;
          if (!std::exchange(begun, true)) read_queries(row, head, queries);
          const bool reread = queries.size() > kFewQueries;
          const int64_t first = row.first_key + keys.begin;
          const auto k = problem_.k.view(first, keys.size(), kv_head, k_, reread);
          const auto v = problem_.v.view(first, keys.size(), kv_head, v_, reread);
          if (row.keys > kPrefetchedItems) {
            const Range next = seen.part(std::min(j + step, seen.end), block);
            ahead_.start({k_grad.runs(keys, 1), v_grad.runs(keys, 1),
                          problem_.k.runs(row.first_key, next, kv_head, 1),
                          problem_.v.runs(row.first_key, next, kv_head, 1)},
                         kStepsPerPanel * ceil_div(queries.size(), kPanel));
          }
          differentiate_tile(row, head, queries, keys, k, v);
          add_by_keys(row, queries, keys, weights_, out_grad_, v_grad, v_);
          add_by_keys(row, queries, keys, score_grads_, q_, k_grad, k_);
          if (bias_sums.data) add_to_bias(row, queries, keys, bias_sums[head], bias_sums.stride);
        }
        q_grad.assume_written(round ? queries.end : queries.begin);
        begun ? q_grad.add(queries, q_grad_, problem_.scale) : q_grad.clear_rest(queries.end);
      }
    }
    k_grad.clear_rest(row.keys);
    v_grad.clear_rest(row.keys);
  }

 private:
  static constexpr int kStepsPerPanel = 4;  // of the prefetcher

  Sums q_sums(const Row& row, int64_t head) const {
    return {given_.gradients.q, row.first_query, problem_.heads, head, problem_.q.width()};
  }
  Sums k_sums(const Row& row, int64_t head) const {
    return {given_.gradients.k, row.first_key, problem_.kv_heads, head, problem_.q.width()};
  }
  Sums v_sums(const Row& row, int64_t head) const {
    return {given_.gradients.v, row.first_key, problem_.kv_heads, head, problem_.v.width()};
  }

  void read_queries(const Row& row, int64_t head, Range queries) {
    const int64_t first = row.first_query + queries.begin, count = queries.size();
    problem_.q.read(first, count, head, q_, problem_.scale);
    pack_columns(q_, count, problem_.q.width(), packed_q_);
    given_.out_grad.read(first, count, head, out_grad_, problem_.kept_scale);
    pack_columns(out_grad_, count, problem_.v.width(), packed_out_grad_);
    if (!problem_.silu) {
      const float* log_sums = given_.log_sums + head * problem_.query_items + first;
      for_vectors<float>(0, count, [&](int64_t i, auto lanes) {
        store(log_sums_ + i, load(log_sums + i, lanes));
        store(dots_ + i, Floats{});
      });
      const auto out = given_.out.view(first, count, head, q_grad_, false);
      const float undo = 1 / problem_.kept_scale;
      const int64_t columns = problem_.v.padded_width();
      for (int64_t i = 0; i < count; ++i) dots_[i] = dot(out_grad_[i], out[i], columns) * undo;
    }
    for (int64_t i = 0; i < count; ++i) fill_row(q_grad_[i], 0, problem_.q.padded_width());
  }

  // Fills weights_ and score_grads_ wherever a run of keys may read them, and adds to q_grad_.
  void differentiate_tile(const Row& row, int64_t head, Range queries, Range keys,
                          Matrix<const float> k, Matrix<const float> v) {
    const int64_t depth = problem_.v.width();
    scores_.begin_tile(row, head, queries, keys);
    for (int64_t i = 0; i < queries.size(); i += kPanel) {
      const Range some = queries.part(queries.begin + i, kPanel);
      const Range seen = problem_.keys_for(row, some).within(keys);
      if (seen.empty()) continue;
      const int64_t j = seen.begin - keys.begin;
      const Panel panel{row, head, some, seen, weights_.from(j, i)};
      const Matrix<float> grads = score_grads_.from(j, i), q_grad = q_grad_.from(i, 0);
      ahead_.step();
      scores_.compute(panel, k.from(j, 0), packed_q_ + i * problem_.q.width());
      ahead_.step();
      multiply(seen.size(), panel.lanes(), depth, Left::rows(v.from(j, 0)),
               Right::packed(packed_out_grad_ + i * depth, depth), grads, {});
      if (problem_.cutoff) {
        scores_.draw(panel);
        scores_.drop(panel, grads);
      }
      ahead_.step();
      problem_.silu ? silu(panel, grads) : softmax(panel, grads, i);
      if (problem_.cutoff) scores_.drop(panel, panel.scores);
      ahead_.step();
      multiply(some.size(), problem_.q.padded_width(), seen.size(), Left::columns(grads),
               Right::rows(k.from(j, 0)), q_grad, q_grad);

      for (Range margin :
           {Range{seen.begin - kKeyRun, seen.begin}, {seen.end, seen.end + kKeyRun}}) {
        margin = margin.within(keys);
        for (int64_t n = margin.begin - keys.begin; n < margin.end - keys.begin; ++n) {
          fill_row(weights_[n] + i, 0, kPanel);
          fill_row(score_grads_[n] + i, 0, kPanel);
        }
      }
    }
  }

  // These two turn scores into weights, and the weights' gradients into the scores'.
  void softmax(const Panel& panel, Matrix<float> grads, int64_t first) const {
    const int64_t count = panel.keys.size(), lanes = panel.lanes();
    const Matrix<float> scores = panel.scores;
    for (int64_t i = 0; i < lanes; i += kWidth) {
      const Floats log_sum = load(log_sums_ + first + i), dot = load(dots_ + first + i);
      for (int64_t j = 0; j < count; ++j) {
        // A huge score may round above the sum that forward made of it.
        const Floats weight = exp_nonpositive(-at_least(log_sum - load(scores[j] + i), 0));
        store(scores[j] + i, weight);
        store(grads[j] + i, weight * (load(grads[j] + i) - dot));
      }
    }
  }

  static void silu(const Panel& panel, Matrix<float> grads) {
    const int64_t count = panel.keys.size(), lanes = panel.lanes();
    const Matrix<float> scores = panel.scores;
    for (int64_t i = 0; i < lanes; i += kWidth) {
      for (int64_t j = 0; j < count; ++j) {
        const Floats score = load(scores[j] + i), gate = sigmoid(score), weight = score * gate;
        const Floats slope = gate + weight * (1 - gate);
        const auto hidden = score == -kInfinity;
        store(scores[j] + i, hidden ? Floats{} : weight);
        store(grads[j] + i, hidden ? Floats{} : slope * load(grads[j] + i));
      }
    }
  }

  // Adds tile [keys, queries] by [queries, width], less what is hidden, to the keys' `sums`.
  void add_by_keys(const Row& row, Range queries, Range keys, Matrix<const float> tile,
                   Matrix<const float> by, Sums& sums, Matrix<float> buffer) const {
    const bool whole = row.distance(queries.begin, keys.end - 1) >= problem_.nearest &&
                       row.distance(queries.end - 1, keys.begin) <= problem_.farthest;
    const int64_t run = whole ? keys.size() : kKeyRun;
    for (int64_t j = 0; j < keys.size(); j += run) {
      const Range some = keys.part(keys.begin + j, run);
      const Range seeing = problem_.queries_for(row, some).within(queries);
      const int64_t i = seeing.begin - queries.begin;
      sums.add_product(some, seeing.size(), Left::rows(tile.from(j, i)), Right::rows(by.from(i, 0)),
                       buffer);
    }
  }

  // Adds each diagonal of score_grads_ to the entry of its distance, of the `size` in `sums`.
  void add_to_bias(const Row& row, Range queries, Range keys, double* sums, int64_t size) const {
    const int64_t least = row.distance(queries.begin, keys.end - 1);
    const int64_t diagonals = queries.size() + keys.size() - 1;
    fill_row(by_distance_, 0, diagonals + kWidth);
    for (int64_t j = 0; j < keys.size(); ++j) {
      const Range seeing =
          problem_.queries_for(row, {keys.begin + j, keys.begin + j + 1}).within(queries);
      float* to = by_distance_ + (keys.size() - 1 - j);
      const float* grads = score_grads_[j];
      for_vectors<float>(
          seeing.begin - queries.begin, seeing.end - queries.begin,
          [&](int64_t i, auto lanes) { store(to + i, load(to + i) + load(grads + i, lanes)); });
    }
    for (int64_t t = std::max<int64_t>(-least, 0); t < diagonals; ++t) {
      sums[std::min(least + t, size - 1)] += by_distance_[t];
    }
  }

  const Problem& problem_;
  const Given& given_;
  Scores scores_;
  Prefetcher ahead_;
  Matrix<float> q_, out_grad_, q_grad_, k_, v_, weights_, score_grads_;
  float *packed_q_, *packed_out_grad_, *log_sums_, *dots_, *by_distance_;
};

}  // namespace

void backward(const Problem& problem, const Heads& out, const float* log_sums,
              const Heads& out_grad, const Gradients& gradients, int threads) {
  const int64_t block = block_size(problem), heads = problem.kv_heads;
  const Plan plan(problem, Pass::kBackward, block, threads);
  const std::vector<Task>& tasks = plan.tasks();
  const Given given{out, out_grad, log_sums, gradients};
  Workers<Backward> workers(plan.threads(), problem, given, plan.most_queries(),
                            std::min(plan.longest(), block));

  // Each task sums the bias's gradient apart, as far as the distances in its rows go.
  auto reach = [&](size_t index) { return std::min(problem.bias_size, tasks[index].longest); };
  std::vector<std::vector<double>> bias_sums(gradients.bias ? tasks.size() : 0);
  for (size_t i = 0; i < bias_sums.size(); ++i) bias_sums[i].resize(problem.heads * reach(i));

  for (int64_t round = 0; round < plan.most_parts(); ++round) {
    plan.run([&](int thread, size_t index) {
      const Task& task = tasks[index];
      if (round >= task.parts) return;
      const FlushDenormals flush;
      const Matrix<double> sums{gradients.bias ? bias_sums[index].data() : nullptr, reach(index)};
      task.for_units(problem.rows, heads, [&](const Row& row, int64_t kv_head, const Row* next) {
        if (next) workers[thread].expect(*next, row, kv_head);
        workers[thread].run(row, kv_head, task, round, sums);
      });
    });
  }

  if (!gradients.bias) return;
  std::vector<double> total(problem.heads * problem.bias_size);
  for (size_t i = 0; i < tasks.size(); ++i) {
    for (int64_t head = 0; head < problem.heads; ++head) {
      for (int64_t t = 0; t < reach(i); ++t) {
        total[head * problem.bias_size + t] += bias_sums[i][head * reach(i) + t];
      }
    }
  }
  std::copy(total.begin(), total.end(), gradients.bias);
}

}  // namespace padless::attention
