// What the forward and backward time loops share.
#pragma once

#include <array>

#include "recurrent/layer.h"

namespace padless::recurrent {

// A layer's options as a cell takes them, with the peepholes of one vector of units.
template <int Peepholes>
struct Options {
  bool has_peephole;
  std::array<Floats, Peepholes> peephole;
  float cell_clip;

  template <class Lanes>
  PADLESS_INLINE Options(const Layer& layer, int64_t unit, Lanes lanes)
      : has_peephole(layer.weights.peephole), peephole{}, cell_clip(layer.cell_clip) {
    for (int i = 0; has_peephole && i < Peepholes; ++i) {
      peephole[i] = load(layer.weights.peephole + i * layer.hidden + unit, lanes);
    }
  }
};

// `count` floats from `from`, or zeros if that is null, then zeros to the end of the last vector.
PADLESS_INLINE void copy_padded(float* to, const float* from, int64_t count) {
  for_vectors<float>(0, count, [&](int64_t i, auto lanes) {
    store(to + i, from ? load(from + i, lanes) : Floats{});
  });
}

// Element (row, column) of a matrix that may be absent.
template <class T>
PADLESS_INLINE T* at(Matrix<T> matrix, int64_t row, int64_t column) {
  return matrix.data ? matrix[row] + column : nullptr;
}

// Copies the inputs of a chunk's tokens [begin, end) to those rows of `to`.
inline void gather_inputs(const Layer& layer, const Chunk& chunk, int begin, int end,
                          Matrix<float> to) {
  constexpr int kAhead = 4;
  for (int i = begin; i < end; ++i) {
    if (i + kAhead < end) prefetch(layer.x[chunk.tokens[i + kAhead].row], layer.inputs);
    copy_padded(to[i], layer.x[chunk.tokens[i].row], layer.inputs);
  }
}

}  // namespace padless::recurrent
