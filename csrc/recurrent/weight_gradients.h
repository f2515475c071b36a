// The gradients of one member's rows of the weights. Each team sums its own tokens, chunk by chunk,
// and the teams' sums are added in a fixed order at the end.
#pragma once

#include "recurrent/threads.h"

namespace padless::recurrent {

class WeightGradients {
 public:
  // With null pointers in `out`, nothing is computed.
  WeightGradients(Worker& worker, const Layer& layer, const Weights<float>& out);

  bool wanted() const { return out_.input; }

  // [peepholes, this member's units]: the time loop adds each token's terms here.
  Matrix<float> peephole_terms() const { return peephole_terms_; }

  void start();

  // Adds a chunk, from the gradients of its slots and the left operands of forward's products.
  template <int Slots>
  void add(int64_t tokens, Matrix<const float> slots, Matrix<const float> x,
           Matrix<const float> masked_h, Matrix<const float> reset_h) {
    if (!wanted()) return;
    add_matrices(tokens, slots, x, masked_h, reset_h);
    add_peepholes();
    for (int64_t u = 0; out_.input_bias && u < units_.padded(); u += kWidth) {
      Floats sums[Slots] = {};
      for (int64_t i = 0; i < tokens; ++i) {
        for (int slot = 0; slot < Slots; ++slot) sums[slot] += load(share_of(slots, slot)[i] + u);
      }
      for (int slot = 0; slot < Slots; ++slot) {
        float* total = vectors_[slot] + units_.begin + u;
        store(total, load(total) + sums[slot]);
      }
    }
  }

  // Every thread must call this, as it waits for them all.
  void finish();

 private:
  // This member's units of one slot.
  Matrix<const float> share_of(Matrix<const float> slots, int slot) const {
    return slots.from(0, slot * round_up(layer_.hidden, kWidth) + units_.begin);
  }
  void add_matrices(int64_t tokens, Matrix<const float> slots, Matrix<const float> x,
                    Matrix<const float> masked_h, Matrix<const float> reset_h);
  void add_peepholes();
  Matrix<float> running_sum(Matrix<float> scratch, float* out, int64_t columns, int team) const;
  void finish_matrix(Matrix<float> scratch, float* out, int64_t columns) const;
  void finish_vector(int row, float* out) const;

  const Worker& worker_;
  const Layer& layer_;
  const Weights<float> out_;
  const Share units_;
  Matrix<float> input_, hidden_;  // the team's sums, shaped like the weights
  Matrix<float> vectors_;         // the team's sums for the slots' biases, then the peepholes
  Matrix<float> peephole_terms_;
  bool empty_ = true;
};

}  // namespace padless::recurrent
