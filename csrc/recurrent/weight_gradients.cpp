#include "recurrent/weight_gradients.h"

namespace padless::recurrent {

WeightGradients::WeightGradients(Worker& worker, const Layer& layer, const Weights<float>& out)
    : worker_(worker),
      layer_(layer),
      out_(out),
      units_(layer.hidden, worker.member, worker.plan.members) {
  peephole_terms_ =
      worker.local.take(layer.cell.peepholes, Share::widest(layer.hidden, worker.plan.members));
  if (!wanted()) return;
  vectors_ = worker.team_memory.take(layer.cell.slots() + layer.cell.peepholes, layer.hidden);
  auto take = [&](int64_t columns) {
    bool all_in_place = worker.plan.teams() == 1 && columns % kWidth == 0;
    return worker.team_memory.take(all_in_place ? 0 : layer.cell.gates * layer.hidden, columns);
  };
  input_ = take(layer.inputs);
  hidden_ = take(layer.hidden);
}

// Where a team keeps its sum. The first uses the result itself, if that has whole vectors.
Matrix<float> WeightGradients::running_sum(Matrix<float> scratch, float* out, int64_t columns,
                                           int team) const {
  if (team == 0 && columns % kWidth == 0) return {out, columns};
  return scratch.from(0, (team - worker_.team) * worker_.team_floats);
}

void WeightGradients::start() {
  const CellTraits& cell = layer_.cell;
  for (int row = 0; row < cell.peepholes; ++row)
    std::fill_n(peephole_terms_[row], units_.padded(), 0.f);
  for (int row = 0; wanted() && row < cell.slots() + cell.peepholes; ++row) {
    std::fill_n(vectors_[row] + units_.begin, units_.padded(), 0.f);
  }
}

void WeightGradients::add_matrices(int64_t tokens, Matrix<const float> slots, Matrix<const float> x,
                                   Matrix<const float> masked_h, Matrix<const float> reset_h) {
  auto add_product = [&](Matrix<float> sums, int gate, int slot, Matrix<const float> right,
                         int64_t columns) {
    Matrix<float> rows = sums.from(gate * layer_.hidden + units_.begin, 0);
    multiply(units_.size(), round_up(columns, kWidth), tokens, Left::columns(share_of(slots, slot)),
             Right::rows(right), rows, empty_ ? Matrix<float>{} : rows);
  };
  const Matrix<float> input = running_sum(input_, out_.input, layer_.inputs, worker_.team);
  const Matrix<float> hidden = running_sum(hidden_, out_.hidden, layer_.hidden, worker_.team);
  for (int gate = 0; gate < layer_.cell.gates; ++gate) {
    add_product(input, gate, gate, x, layer_.inputs);
    add_product(hidden, gate, layer_.cell.recurrent_slot(gate),
                gate < layer_.cell.summed_gates ? masked_h : reset_h, layer_.hidden);
  }
  empty_ = false;
}

void WeightGradients::add_peepholes() {
  for (int row = 0; out_.peephole && row < layer_.cell.peepholes; ++row) {
    float *total = vectors_[layer_.cell.slots() + row] + units_.begin,
          *terms = peephole_terms_[row];
    for (int64_t u = 0; u < units_.padded(); u += kWidth) {
      store(total + u, load(total + u) + load(terms + u));
      store(terms + u, Floats{});
    }
  }
}

void WeightGradients::finish() {
  if (!wanted()) return;
  worker_.sync_all();
  finish_matrix(input_, out_.input, layer_.inputs);
  finish_matrix(hidden_, out_.hidden, layer_.hidden);
  if (worker_.team != 0) return;
  for (int gate = 0; out_.input_bias && gate < layer_.cell.gates; ++gate) {
    finish_vector(gate, out_.input_bias + gate * layer_.hidden);
    finish_vector(layer_.cell.recurrent_slot(gate), out_.hidden_bias + gate * layer_.hidden);
  }
  for (int row = 0; out_.peephole && row < layer_.cell.peepholes; ++row) {
    finish_vector(layer_.cell.slots() + row, out_.peephole + row * layer_.hidden);
  }
}

void WeightGradients::finish_matrix(Matrix<float> scratch, float* out, int64_t columns) const {
  // The plan leaves no team without tokens, unless the batch has none.
  const int teams = worker_.plan.teams(), filled = empty_ ? 0 : teams;
  if (filled == 1 && running_sum(scratch, out, columns, 0).data == out) return;
  const int64_t begin = units_.begin + units_.size() * worker_.team / teams;
  const int64_t end = units_.begin + units_.size() * (worker_.team + 1) / teams;
  for (int gate = 0; gate < layer_.cell.gates; ++gate) {
    for (int64_t row = gate * layer_.hidden + begin; row < gate * layer_.hidden + end; ++row) {
      for_vectors<float>(0, columns, [&](int64_t k, auto lanes) {
        Floats sum = {};
        for (int team = 0; team < filled; ++team) {
          sum += load(running_sum(scratch, out, columns, team)[row] + k);
        }
        store(out + row * columns + k, sum, lanes);
      });
    }
  }
}

void WeightGradients::finish_vector(int row, float* out) const {
  for_vectors<float>(units_.begin, units_.end, [&](int64_t u, auto lanes) {
    Floats sum = {};
    for (int team = 0; team < worker_.plan.teams(); ++team) {
      sum += load(vectors_[row] + team * worker_.team_floats + u);
    }
    store(out + u, sum, lanes);
  });
}

}  // namespace padless::recurrent
