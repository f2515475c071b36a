// A whole transformer encoder layer in inference, for batches so small that calling its dozen ops
// one by one from Python would take several times as long as they do.
#pragma once

#include "attention/attention.h"

namespace padless::attention {

// weight is [outputs, inputs] for a linear layer and [outputs] for a norm. bias may be null.
struct Affine {
  const float *weight, *bias;
};

struct ShortLayer {
  int64_t width, hidden;  // with no hidden units, it is the attention and its projections alone
  Affine in_proj, out_proj, linear1, linear2, norm1, norm2;
  float eps1, eps2;
  bool norm_first, gelu;
};

// x and out are [items, width]. `problem` has all but its q, k and v.
void run_short_layer(const ShortLayer& layer, Problem problem, const float* x, float* out,
                     int threads);

}  // namespace padless::attention
