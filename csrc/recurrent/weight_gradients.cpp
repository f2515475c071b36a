#include "recurrent/weight_gradients.h"

namespace padless::recurrent {

WeightGradients::WeightGradients(Seat& seat, const Layer& layer, const Weights<float>& out,
                                 int joined)
    : seat_(seat),
      layer_(layer),
      out_(out),
      joined_(joined),
      units_(layer.hidden, seat.member, seat.plan.members) {
  peephole_terms_ = seat.own.take(3, Share::widest(layer.hidden, seat.plan.members));
  if (!wanted()) return;
  vectors_ = seat.of_team.take(7, layer.hidden);
  auto take = [&](int64_t columns) {
    bool all_in_place = seat.plan.teams() == 1 && columns % kWidth == 0;
    return seat.of_team.take(all_in_place ? 0 : layer.gates() * layer.hidden, columns);
  };
  input_ = take(layer.inputs);
  hidden_ = take(layer.hidden);
}

// Where a team keeps its sum. The first uses the result itself, if that has whole vectors.
Matrix<float> WeightGradients::running_sum(Matrix<float> scratch, float* out, int64_t columns,
                                           int team) const {
  if (team == 0 && columns % kWidth == 0) return {out, columns};
  return scratch.from(0, (team - seat_.team) * seat_.team_floats);
}

void WeightGradients::start() {
  for (int row = 0; row < 3; ++row) std::fill_n(peephole_terms_[row], units_.padded(), 0.f);
  for (int row = 0; wanted() && row < 7; ++row) {
    std::fill_n(vectors_[row] + units_.begin, units_.padded(), 0.f);
  }
}

void WeightGradients::add(int64_t tokens, Matrix<const float> slots, Matrix<const float> x,
                          Matrix<const float> seen, Matrix<const float> second_seen) {
  if (!wanted()) return;
  const int64_t slot_width = round_up(layer_.hidden, kWidth);
  auto own = [&](int slot) { return slots.from(0, slot * slot_width + units_.begin); };
  auto add_product = [&](Matrix<float> sums, int gate, int slot, Matrix<const float> right,
                         int64_t columns) {
    Matrix<float> rows = sums.from(gate * layer_.hidden + units_.begin, 0);
    multiply(units_.size(), round_up(columns, kWidth), tokens, Left::columns(own(slot)),
             Right::rows(right), rows, empty_ ? Matrix<float>{} : rows);
  };
  const Matrix<float> input = running_sum(input_, out_.input, layer_.inputs, seat_.team);
  const Matrix<float> hidden = running_sum(hidden_, out_.hidden, layer_.hidden, seat_.team);
  for (int gate = 0; gate < layer_.gates(); ++gate) {
    add_product(input, gate, gate, x, layer_.inputs);
    add_product(hidden, gate, hidden_slot(gate), gate < joined_ ? seen : second_seen,
                layer_.hidden);
  }
  empty_ = false;

  for (int64_t u = 0; u < units_.padded(); u += kWidth) {
    Floats sums[7] = {};
    for (int64_t i = 0; out_.input_bias && i < tokens; ++i) {
      for (int slot = 0; slot < 4; ++slot) sums[slot] += load(own(slot)[i] + u);
    }
    for (int row = 0; row < 3; ++row) {
      sums[4 + row] = load(peephole_terms_[row] + u);
      store(peephole_terms_[row] + u, Floats{});
    }
    for (int row = 0; row < 7; ++row) {
      float* total = vectors_[row] + units_.begin + u;
      store(total, load(total) + sums[row]);
    }
  }
}

void WeightGradients::finish() {
  if (!wanted()) return;
  seat_.meet_all();
  finish_matrix(input_, out_.input, layer_.inputs);
  finish_matrix(hidden_, out_.hidden, layer_.hidden);
  if (seat_.team != 0) return;
  for (int gate = 0; out_.input_bias && gate < layer_.gates(); ++gate) {
    finish_vector(gate, out_.input_bias + gate * layer_.hidden);
    finish_vector(hidden_slot(gate), out_.hidden_bias + gate * layer_.hidden);
  }
  for (int row = 0; out_.peephole && row < 3; ++row) {
    finish_vector(4 + row, out_.peephole + row * layer_.hidden);
  }
}

void WeightGradients::finish_matrix(Matrix<float> scratch, float* out, int64_t columns) const {
  // The plan leaves no team without tokens, unless the batch has none.
  const int teams = seat_.plan.teams(), filled = empty_ ? 0 : teams;
  if (filled == 1 && running_sum(scratch, out, columns, 0).data == out) return;
  const int64_t begin = units_.begin + units_.size() * seat_.team / teams;
  const int64_t end = units_.begin + units_.size() * (seat_.team + 1) / teams;
  for (int gate = 0; gate < layer_.gates(); ++gate) {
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
    for (int team = 0; team < seat_.plan.teams(); ++team) {
      sum += load(vectors_[row] + team * seat_.team_floats + u);
    }
    store(out + u, sum, lanes);
  });
}

}  // namespace padless::recurrent
