// From the NamedTuples of ops/attention/_call.py to a checked Problem.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "attention/attention.h"
#include "attention/short_layer.h"
#include "core/array.h"

namespace padless::attention {
namespace {

struct CallFields {
  Array q, k, v, q_offsets, k_offsets, bias;
  bool causal;
  std::optional<int64_t> window;
  double scale, dropout_p;
  std::string_view activation;
  PADLESS_FIELDS(q, k, v, q_offsets, k_offsets, bias, causal, window, scale, dropout_p, activation)
};

struct GradientsFields {
  Array q, k, v, bias;
  PADLESS_FIELDS(q, k, v, bias)
};

struct LayerFields {
  std::vector<Array> weights;
  int64_t heads;
  float eps1, eps2;
  bool norm_first, gelu;
  PADLESS_FIELDS(weights, heads, eps1, eps2, norm_first, gelu)
};

Heads heads_of(const Array& array, const char* name, int64_t items, int64_t heads, int64_t width) {
  Heads found;
  with_float_type(array, [&]<class T>(T) {
    if constexpr (std::is_same_v<T, double>) {
      throw std::invalid_argument(std::string(name) + " is float64.");
    } else {
      T* data = array.strided<T>(name, {items, heads, width});
      found = Heads(data, array.stride(0), array.stride(1), width);
    }
  });
  return found;
}

// Each offset is read once, so the rows stay valid whatever another thread writes.
std::vector<Row> rows_of(const Array& q_offsets, const Array& k_offsets, int64_t query_items,
                         int64_t key_items) {
  const int64_t count = k_offsets.numel() - 1;
  const int64_t* queries = q_offsets.optional<int64_t>("q's offsets", {count + 1});
  const int64_t* keys = k_offsets.data<int64_t>("k's offsets", {count + 1});
  std::vector<Row> rows;
  rows.reserve(std::max<int64_t>(count, 0));
  int64_t query = 0, key = 0;
  bool valid = count >= 0 && keys[0] == 0 && (!queries || queries[0] == 0);
  for (int64_t b = 1; valid && b <= count; ++b) {
    const int64_t query_end = queries ? queries[b] : b, key_end = keys[b];
    valid = query_end >= query && key_end >= key;
    if (valid && (query_end > query || key_end > key)) {
      rows.push_back({query, query_end - query, key, key_end - key});
    }
    query = query_end, key = key_end;
  }
  if (!valid || query != query_items || key != key_items) {
    throw std::invalid_argument("offsets must rise from 0 to the number of values.");
  }
  return rows;
}

Problem problem_of(const CallFields& call, uint64_t seed, int cutoff) {
  const int64_t queries = call.q.size(0), heads = call.q.size(1), width = call.q.size(2);
  const int64_t keys = call.k.size(0), kv_heads = call.k.size(1), v_width = call.v.size(2);
  const int64_t bias_size = call.bias ? call.bias.size(1) : 0;
  const int64_t window = std::min(call.window.value_or(INT64_MAX), queries + keys + 1);
  if (std::min({heads, kv_heads, width, v_width, window}) < 1 || heads % kv_heads ||
      (call.bias && (bias_size < 1 || !call.causal))) {
    throw std::invalid_argument("the heads, their sizes, the window or the bias are not valid.");
  }
  return {heads_of(call.q, "q", queries, heads, width),
          heads_of(call.k, "k", keys, kv_heads, width),
          heads_of(call.v, "v", keys, kv_heads, v_width),
          rows_of(call.q_offsets, call.k_offsets, queries, keys),
          heads,
          kv_heads,
          queries,
          keys,
          call.causal ? 0 : 1 - window,
          window - 1,
          float(call.scale),
          call.activation == "silu",
          call.bias.optional<float>("relative_bias", {heads, bias_size}),
          bias_size,
          seed,
          cutoff,
          float(call.dropout_p < 1 ? 1 / (1 - call.dropout_p) : 1)};
}

Heads like_output(const Problem& problem, const Array& array, const char* name) {
  return heads_of(array, name, problem.query_items, problem.heads, problem.v.width());
}

void run_forward(CallFields call, int64_t seed, int cutoff, Array out, Array log_sums,
                 int threads) {
  const Problem problem = problem_of(call, seed, cutoff);
  forward(problem, like_output(problem, out, "out"),
          log_sums.optional<float>("log_sums", {problem.heads, problem.query_items}), threads);
}

void run_backward(CallFields call, int64_t seed, int cutoff, Array out, Array log_sums,
                  Array out_grad, GradientsFields found, int threads) {
  const Problem problem = problem_of(call, seed, cutoff);
  const int64_t queries = problem.query_items, keys = problem.key_items, heads = problem.heads;
  const Gradients gradients{
      found.q.data<float>("q's gradient", {queries, heads, problem.q.width()}),
      found.k.data<float>("k's gradient", {keys, problem.kv_heads, problem.q.width()}),
      found.v.data<float>("v's gradient", {keys, problem.kv_heads, problem.v.width()}),
      call.bias ? found.bias.optional<float>("the bias's gradient", {heads, problem.bias_size})
                : nullptr};
  backward(problem, problem.silu ? Heads{} : like_output(problem, out, "out"),
           problem.silu ? nullptr : log_sums.data<float>("log_sums", {heads, queries}),
           like_output(problem, out_grad, "out's gradient"), gradients, threads);
}

void short_layer(LayerFields fields, Array x, Array offsets, bool causal, Array out, int threads) {
  const std::vector<Array>& weights = fields.weights;
  const bool whole = weights.size() > 4;
  const int64_t width = x.size(x.ndim() - 1), hidden = whole ? weights.at(4).size(0) : 0;
  if (std::min(width, fields.heads) < 1 || hidden < whole || width % fields.heads) {
    throw std::invalid_argument("the layer's sizes are not valid.");
  }
  const int64_t items = x.numel() / width;
  auto affine = [&](int index, int64_t outputs, int64_t inputs) {
    if (index > 1 && !whole) return Affine{};
    const Array &weight = weights.at(2 * index), &bias = weights.at(2 * index + 1);
    if (weight.size(0) != outputs) throw std::invalid_argument("a weight has the wrong shape.");
    return Affine{weight.data<float>("a weight", {outputs, inputs}),
                  bias.optional<float>("a bias", {outputs})};
  };
  const ShortLayer layer{width,
                         hidden,
                         affine(0, 3 * width, width),
                         affine(1, width, width),
                         affine(2, hidden, width),
                         affine(3, width, hidden),
                         affine(4, width, 1),
                         affine(5, width, 1),
                         fields.eps1,
                         fields.eps2,
                         fields.norm_first,
                         fields.gelu};
  Problem problem{};
  problem.rows = rows_of(offsets, offsets, items, items);
  problem.heads = problem.kv_heads = fields.heads;
  problem.query_items = problem.key_items = problem.farthest = items;
  problem.nearest = causal ? 0 : -items;
  problem.scale = 1 / std::sqrt(double(width / fields.heads));
  problem.kept_scale = 1;
  run_short_layer(layer, std::move(problem), x.data<float>("x", {items, width}),
                  out.data<float>("out", {items, width}), threads);
}

}  // namespace
}  // namespace padless::attention

namespace padless {

void bind_attention(nb::module_& m) {
  def_kernel(m, "attention_forward", attention::run_forward);
  def_kernel(m, "attention_backward", attention::run_backward);
  def_kernel(m, "short_layer", attention::short_layer);
}

}  // namespace padless
