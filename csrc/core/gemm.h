// Float32 matrix products on one thread, for operands that the caller keeps in cache.
#pragma once

#include "core/simd.h"

namespace padless {

constexpr int kWidth = kLanes<float>;

// A tile of 6 rows by a panel's vectors, with its operands, fills the 32 or 16 vector registers.
constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif
constexpr int kPanel = kPanelVectors * kWidth;

// Row i starts at data + i * stride.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
  operator Matrix<const T>() const { return {data, stride}; }
};

// A stride for rows of `width` floats: an odd number of cache lines, so that the rows of a column
// fall in different cache sets.
constexpr int64_t spread_stride(int64_t width) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return (ceil_div(width, kLine) | 1) * kLine;
}

// The left operand: element (i, k) is data[i * row + k * step].
struct Left {
  const float* data;
  int64_t row, step;

  static Left rows(Matrix<const float> m) { return {m.data, m.stride, 1}; }
  static Left columns(Matrix<const float> m) { return {m.data, 1, m.stride}; }
};

// The right operand: element (k, j) is data[j / kPanel * panel + k * step + j % kPanel].
struct Right {
  const float* data;
  int64_t step, panel;

  static Right rows(Matrix<const float> m) { return {m.data, m.stride, kPanel}; }
  static Right packed(const float* data, int64_t depth) { return {data, kPanel, depth * kPanel}; }
  Right from_row(int64_t k) const { return {data + k * step, step, panel}; }
};

constexpr int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, kPanel);
}

// Memory that the caller will need next, and that is not in cache.
struct Upcoming {
  const void* data = nullptr;
  int64_t bytes = 0;
};

// c = start + a b, where c is [rows, columns] and `columns` is a multiple of kWidth.
//
// `start` may be c itself, one row repeated (stride 0), or null for zeros. `backwards` takes b's
// panels last to first: alternating it reuses what stayed in cache when b is a little too large.
// `upcoming` is prefetched at an even pace during the product, in place of the operands.
void multiply(int64_t rows, int64_t columns, int64_t depth, Left a, Right b, Matrix<float> c,
              Matrix<const float> start, bool backwards = false, Upcoming upcoming = {});

// c = start + a w^T, reading w [columns, depth] where it lies. For a few rows this beats packing.
// `columns` may be anything, but c and start must have room for a multiple of 4.
void multiply_unpacked(int64_t rows, int64_t columns, int64_t depth, Matrix<const float> a,
                       Matrix<const float> w, Matrix<float> c, Matrix<const float> start,
                       bool backwards = false);

// Writes the transpose of w [count, depth] as the kWidth columns from `column` on of a packed
// operand. Columns past `count` are zero.
void pack_transposed(Matrix<const float> w, int64_t count, int64_t depth, float* packed,
                     int64_t column);

// Writes `count` floats, and then zeros, as row k of a packed operand [depth, columns].
void pack_row(const float* row, int64_t count, float* packed, int64_t k, int64_t depth,
              int64_t columns);

}  // namespace padless
