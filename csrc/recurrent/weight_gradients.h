// The gradients of one member's rows of the weights. Each team sums its own tokens, chunk by chunk,
// and the teams' sums are added in a fixed order at the end.
#pragma once

#include "recurrent/plan.h"

namespace padless::recurrent {

class WeightGradients {
 public:
  // `joined` is the cell's kJoined. With null pointers in `out`, nothing is computed.
  WeightGradients(Seat& seat, const Layer& layer, const Weights<float>& out, int joined);

  bool wanted() const { return out_.input; }

  // [3, this member's units]: the time loop adds each token's terms here.
  Matrix<float> peephole_terms() const { return peephole_terms_; }

  void start();

  // Adds a chunk, from the gradients of its slots and the left operands of its three products.
  void add(int64_t tokens, Matrix<const float> slots, Matrix<const float> x,
           Matrix<const float> seen, Matrix<const float> second_seen);

  // Every thread must call this, as it waits for them all.
  void finish();

 private:
  int hidden_slot(int gate) const { return gate < joined_ ? gate : 3; }
  Matrix<float> running_sum(Matrix<float> scratch, float* out, int64_t columns, int team) const;
  void finish_matrix(Matrix<float> scratch, float* out, int64_t columns) const;
  void finish_vector(int row, float* out) const;

  const Seat& seat_;
  const Layer& layer_;
  const Weights<float> out_;
  const int joined_;
  const Share units_;
  Matrix<float> input_, hidden_;  // the team's sums, shaped like the weights
  Matrix<float> vectors_;         // the team's sums for the 4 slots' biases, then the 3 peepholes
  Matrix<float> peephole_terms_;
  bool empty_ = true;
};

}  // namespace padless::recurrent
