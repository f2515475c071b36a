// One thread's columns of a row of floats.
#pragma once

#include <algorithm>

#include "core/gemm.h"

namespace padless {

// Part `part` of `parts` of [0, total), cut at whole vectors.
struct Share {
  int64_t begin, end;

  Share(int64_t total, int part, int parts) {
    int64_t vectors = ceil_div(total, kWidth);
    begin = std::min(total, vectors * part / parts * kWidth);
    end = std::min(total, vectors * (part + 1) / parts * kWidth);
  }
  int64_t size() const { return end - begin; }
  int64_t padded() const { return round_up(size(), kWidth); }

  // The greatest padded() of any part.
  static int64_t widest(int64_t total, int parts) {
    return ceil_div(ceil_div(total, kWidth), parts) * kWidth;
  }
};

}  // namespace padless
