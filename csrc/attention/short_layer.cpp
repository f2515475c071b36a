#include "attention/short_layer.h"

#include <cmath>

#include "attention/scores.h"
#include "core/rows.h"

namespace padless::attention {
namespace {

// With erf from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
PADLESS_INLINE Floats gelu(Floats x) {
  const Floats t = 1 / (1 + (x < 0 ? -x : x) * (0.3275911f * 0.70710678f));
  const Floats series =
      (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t +
      0.254829592f;
  const Floats tail = 0.5f * series * t * exp_nonpositive(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

class LayerBuffers {
 public:
  LayerBuffers(Arena& arena, const ShortLayer& layer, int64_t items)
      : qkv(arena.take(items, 3 * layer.width)),
        hidden(arena.take(items, layer.hidden)),
        a(arena.take(items, layer.width)),
        b(arena.take(items, layer.width)),
        items_(items),
        width_(layer.width),
        panel_(arena.take(std::max(layer.width, layer.hidden) * kPanel)) {}

  // to = from weight^T + bias, a panel of the weight at a time.
  void linear(Affine affine, int64_t inputs, int64_t outputs, Matrix<const float> from,
              Matrix<float> to) const {
    const Matrix<const float> weight{affine.weight, inputs};
    for (int64_t j = 0; j < outputs; j += kPanel) {
      const int64_t count = std::min<int64_t>(kPanel, outputs - j);
      float bias[kPanel] = {};
      if (affine.bias) copy_row(bias, affine.bias + j, count);
      pack_columns(weight.from(j, 0), count, inputs, panel_);
      multiply(items_, round_up(count, kWidth), inputs, Left::rows(from),
               Right::packed(panel_, inputs), to.from(0, j), {bias, 0});
    }
  }

  void add(Matrix<const float> x, Matrix<const float> y, Matrix<float> to) const {
    for (int64_t i = 0; i < items_; ++i) {
      for_vectors<float>(0, width_, [&](int64_t d, auto lanes) {
        store(to[i] + d, load(x[i] + d, lanes) + load(y[i] + d, lanes), lanes);
      });
    }
  }

  void norm(Affine affine, float eps, Matrix<const float> from, Matrix<float> to) const {
    for (int64_t i = 0; i < items_; ++i) {
      const float* x = from[i];
      float* y = to[i];
      Floats sum{};
      for_vectors<float>(0, width_, [&](int64_t d, auto lanes) { sum += load(x + d, lanes); });
      const float mean = sum_lanes(sum) / width_;
      for_vectors<float>(0, width_, [&](int64_t d, auto lanes) {
        store(y + d, load(x + d, lanes) - mean, lanes);
      });
      const float scale = 1 / std::sqrt(dot(y, y, width_) / width_ + eps);
      for_vectors<float>(0, width_, [&](int64_t d, auto lanes) {
        const Floats bias = affine.bias ? load(affine.bias + d, lanes) : Floats{};
        store(y + d, load(y + d, lanes) * scale * load(affine.weight + d, lanes) + bias, lanes);
      });
    }
  }

  const Matrix<float> qkv, hidden, a, b;

 private:
  int64_t items_, width_;
  float* panel_;
};

}  // namespace

void run_short_layer(const ShortLayer& layer, Problem problem, const float* x_data, float* out_data,
                     int threads) {
  const int64_t items = problem.query_items, width = layer.width, size = width / problem.heads;
  Workers<LayerBuffers> memory(1, layer, items);
  const LayerBuffers& own = memory[0];
  const Matrix<const float> x{x_data, width};
  const Matrix<float> out{out_data, width};
  auto heads = [&](Matrix<float> m, int part) {
    return Heads(m.data + part * width, m.stride, size, size);
  };

  if (layer.norm_first) own.norm(layer.norm1, layer.eps1, x, own.a);
  own.linear(layer.in_proj, width, 3 * width, layer.norm_first ? own.a : x, own.qkv);
  problem.q = heads(own.qkv, 0), problem.k = heads(own.qkv, 1), problem.v = heads(own.qkv, 2);
  forward(problem, heads(own.a, 0), nullptr, threads);
  own.linear(layer.out_proj, width, width, own.a, own.b);
  if (layer.hidden == 0) {
    for (int64_t i = 0; i < items; ++i) copy_row(out[i], own.b[i], width);
    return;
  }
  own.add(x, own.b, out);

  if (layer.norm_first) {
    own.norm(layer.norm2, layer.eps2, out, own.a);
  } else {
    own.norm(layer.norm1, layer.eps1, out, out);
  }
  own.linear(layer.linear1, width, layer.hidden, layer.norm_first ? own.a : out, own.hidden);
  for (int64_t i = 0; i < items; ++i) {
    for (int64_t d = 0; d < layer.hidden; d += kWidth) {
      const Floats h = load(own.hidden[i] + d);
      store(own.hidden[i] + d, layer.gelu ? gelu(h) : h < 0 ? Floats{} : h);
    }
  }
  own.linear(layer.linear2, layer.hidden, width, own.hidden, own.b);
  own.add(out, own.b, out);
  if (!layer.norm_first) own.norm(layer.norm2, layer.eps2, out, out);
}

}  // namespace padless::attention
