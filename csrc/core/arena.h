// A bump allocator over one buffer of floats.
#pragma once

#include "core/gemm.h"
#include "core/scratch.h"

namespace padless {

// Each part starts on a cache line. Without a buffer it only adds up their sizes, so the same code
// can first measure a buffer and then divide it.
class Arena {
 public:
  explicit Arena(float* data = nullptr) : data_(data) {}

  float* take(int64_t floats) {
    float* part = data_ ? data_ + used_ : nullptr;
    const int64_t taken = round_up(floats + kSanitized, kCacheLine / sizeof(float));
    if (part) forbid(part + floats, (taken - floats) * sizeof(float));
    used_ += taken;
    return part;
  }
  Matrix<float> take(int64_t rows, int64_t columns) {
    int64_t stride = spread_stride(columns);
    return {take(rows * stride), stride};
  }
  int64_t used() const { return used_; }

 private:
  float* data_;
  int64_t used_ = 0;
};

}  // namespace padless
