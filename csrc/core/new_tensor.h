// A float32 result made in C++, in a fifth of the time that `torch.empty` takes. Like a tensor from
// NumPy, it cannot be resized.
#pragma once

#include <span>

#include "core/array.h"

namespace padless {

struct NewTensor {
  NewTensor() = default;  // None
  // Uninitialized and contiguous, with at most 4 dimensions. It needs the GIL.
  explicit NewTensor(std::span<const int64_t> shape);

  nb::object tensor = nb::none();
  float* data = nullptr;
};

}  // namespace padless
