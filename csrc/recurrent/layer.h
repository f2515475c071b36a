// One direction of one recurrent layer, as raw pointers that the binding has checked.
//
// B sequences, I inputs, H hidden units, G gates; "rows" counts tokens and any padding. A matrix
// that holds both directions is given from this direction's first column. Null means absent.
#pragma once

#include "core/int8.h"
#include "segments/chunks.h"

namespace padless::recurrent {

using segments::Batch, segments::Chunk, segments::Sequences, segments::Token;

// A cell's sizes and options. cell.h says what they mean for its functions.
struct CellTraits {
  std::string_view name;      // as in Python's `CELLS`
  int gates;                  // blocks of H rows in the weights
  int summed_gates = gates;   // the first ones, which take the plain sum of both products
  int saved_gates = gates;    // blocks of H numbers that a step saves for backward
  bool has_c = false;         // whether it carries a second state beside h
  int output_gate = -1;       // if so, the saved gate that gives h together with c
  int forget_gate = -1;       // the gate to which `forget_bias` is added
  int peepholes = 0;          // rows in the optional peephole weight
  bool reset_before = false;  // whether the gates that are not summed multiply r * h, and not h

  constexpr int separate_gates() const { return gates - summed_gates; }
  constexpr int slots() const { return gates + separate_gates(); }
  constexpr int recurrent_slot(int gate) const {
    return gate < summed_gates ? gate : gate + separate_gates();
  }
};

template <class T>
struct Weights {
  T* input = nullptr;        // [G * H, I]
  T* hidden = nullptr;       // [G * H, H]
  T* input_bias = nullptr;   // [G * H]
  T* hidden_bias = nullptr;  // [G * H]
  T* peephole = nullptr;     // [peepholes, H]
};

// A frozen weight [G * H, depth], packed in float32 or else in int8.
struct PackedWeight {
  const float* floats = nullptr;
  int8::Blocked int8{};
  int64_t depth = 0, gate_columns = 0;  // the latter is H, rounded up
};

struct PackedWeights {
  PackedWeight input, hidden, projection;
};

struct Layer {
  CellTraits cell;
  const Batch& batch;
  int64_t inputs, hidden;
  bool reverse;
  Matrix<const float> x;  // [rows, I]
  Weights<const float> weights;
  Matrix<const float> h0, state0;  // [B, H]; the state is c if the cell has one, or else h again
  Matrix<const float> masks;       // [B, H]
  const bool* resets;              // [rows]
  float cell_clip, forget_bias;
  // Only a frozen layer has these, and it has no backward pass. They replace the matrices in
  // `weights`. With a projection, h and the output are `proj_size` wide.
  const PackedWeights* packed = nullptr;
  int64_t proj_size = 0;

  int64_t h_size() const { return proj_size ? proj_size : hidden; }
  bool is_int8() const { return packed && !packed->input.floats; }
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

// The time loops, compiled for one cell.
struct CompiledCell {
  CellTraits traits;
  void (*forward)(const Layer&, const Outputs&, int threads);
  void (*backward)(const Layer&, const Upstream&, const Gradients&, int threads);  // or null
};

template <class Cell>
CompiledCell compile_cell();  // defined in cell.h, and instantiated by each cell's file

const CompiledCell& find_cell(std::string_view name);

}  // namespace padless::recurrent
