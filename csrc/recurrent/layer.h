// One direction of one recurrent layer, as raw pointers that the binding has checked.
//
// B sequences, I inputs, H hidden units, G gates; "rows" counts tokens and any padding. A matrix
// that holds both directions is given from this direction's first column. Null means absent.
#pragma once

#include "core/gemm.h"
#include "segments/sequences.h"

namespace padless::recurrent {

enum class Kind { kLstm, kGru, kGruResetBefore };

template <class T>
struct Weights {
  T* input = nullptr;        // [G * H, I]
  T* hidden = nullptr;       // [G * H, H]
  T* input_bias = nullptr;   // [G * H]
  T* hidden_bias = nullptr;  // [G * H]
  T* peephole = nullptr;     // [3, H]
};

struct Layer {
  Kind kind;
  const Batch& batch;
  int64_t inputs, hidden;
  bool reverse;
  Matrix<const float> x;  // [rows, I]
  Weights<const float> weights;
  Matrix<const float> h0, state0;  // [B, H]; the state is the LSTM's c, or the GRU's h again
  Matrix<const float> masks;       // [B, H]
  const bool* resets;              // [rows]
  float cell_clip, forget_bias;

  int gates() const { return kind == Kind::kLstm ? 4 : 3; }
};

struct Outputs {
  Matrix<float> output, states;  // [rows, H]
  Matrix<float> gates;           // [rows, saved gates * H]
  Matrix<float> h, state;        // [B, H], final
};

struct Upstream {
  Matrix<const float> states, gates;             // as forward wrote them
  Matrix<const float> output_grad, states_grad;  // [rows, H]
  Matrix<const float> h_grad, state_grad;        // [B, H], of the final ones
};

struct Gradients {
  Matrix<float> x;  // [rows, I]; the reverse direction adds to what is there
  Weights<float> weights;
  Matrix<float> h0, c0;  // [B, H]
  Matrix<float> gates;   // [rows, G * H], before the activations
};

void forward(const Layer& layer, const Outputs& outputs, int threads);
void backward(const Layer& layer, const Upstream& upstream, const Gradients& gradients,
              int threads);

}  // namespace padless::recurrent
