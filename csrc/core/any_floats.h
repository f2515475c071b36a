// A contiguous tensor of any floating-point type, for kernels that work in float32.
#pragma once

#include "core/array.h"
#include "core/gemm.h"
#include "core/rows.h"

namespace padless {

class AnyFloats {
 public:
  AnyFloats() = default;

  // Stays empty for None.
  AnyFloats(const Array& array, const char* name, std::initializer_list<int64_t> shape) {
    if (!array) return;
    with_float_type(array, [&]<class T>(T) {
      data_ = reinterpret_cast<char*>(array.data<T>(name, shape));
      bytes_ = sizeof(T);
      half_ = std::is_same_v<T, Half>;
    });
  }

  explicit operator bool() const { return bytes_ != 0; }

  // The elements where they lie, or null if they are not float32.
  const float* floats() const { return bytes_ == 4 ? reinterpret_cast<float*>(data_) : nullptr; }

  Upcoming span(int64_t first, int64_t count) const {
    return {data_ + first * bytes_, count * bytes_};
  }

  float operator[](int64_t i) const {
    if (bytes_ == 4) return floats()[i];
    if (bytes_ == 8) return reinterpret_cast<double*>(data_)[i];
    const Shorts bits = {reinterpret_cast<uint16_t*>(data_)[i]};
    return (half_ ? widen(bits, Half{}) : widen(bits, BFloat16{}))[0];
  }

  // Copies `count` elements to `to`, and then zeros up to a whole vector. Not for float64.
  PADLESS_INLINE void read(int64_t first, int64_t count, float* to) const {
    with_elements(first, [=](auto* from) {
      for_vectors<float>(0, count,
                         [=](int64_t i, auto lanes) { store(to + i, load(from + i, lanes)); });
    });
  }

  // Not for float64.
  PADLESS_INLINE void write(int64_t first, int64_t count, const float* from) const {
    with_elements(first, [=](auto* to) { copy_row(to, from, count); });
  }

  // Calls body with a pointer of the elements' own type. Not for float64.
  template <class Body>
  PADLESS_INLINE void with_elements(int64_t first, Body body) const {
    if (bytes_ == 4) return body(reinterpret_cast<float*>(data_) + first);
    if (half_) return body(reinterpret_cast<Half*>(data_) + first);
    body(reinterpret_cast<BFloat16*>(data_) + first);
  }

 private:
  char* data_ = nullptr;
  int64_t bytes_ = 0;
  bool half_ = false;
};

}  // namespace padless
