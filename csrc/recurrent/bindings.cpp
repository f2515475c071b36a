// From the NamedTuples of ops/recurrent/_layer.py to checked pointers, one direction at a time.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/scratch.h"
#include "recurrent/layer.h"

namespace padless::recurrent {
namespace {

using Name = std::string_view;

struct WeightsFields {
  Array input, hidden, input_bias, hidden_bias, peephole;
  PADLESS_FIELDS(input, hidden, input_bias, hidden_bias, peephole)
};

struct LayerFields {
  Name cell, layout;
  int64_t batch, hidden;
  std::vector<WeightsFields> weights;
  Array x, index, h0, c0, resets, masks;
  float cell_clip, forget_bias;
  PADLESS_FIELDS(cell, layout, batch, hidden, weights, x, index, h0, c0, resets, masks, cell_clip,
                 forget_bias)
};

struct ResultFields {
  Array output, h, c, states, gates;
  PADLESS_FIELDS(output, h, c, states, gates)
};

struct UpstreamFields {
  Array states, gates, output_grad, h_grad, c_grad, states_grad;
  PADLESS_FIELDS(states, gates, output_grad, h_grad, c_grad, states_grad)
};

struct GradientsFields {
  Array x, h0, c0, gates;
  std::vector<WeightsFields> weights;
  PADLESS_FIELDS(x, h0, c0, gates, weights)
};

// Checks the tensors of a call against its layer, and gives one direction's part of each.
class CheckedLayer {
 public:
  explicit CheckedLayer(const LayerFields& fields)
      : fields_(fields),
        batch(fields.layout, fields.batch, fields.x, fields.index),
        cell(find_cell(fields.cell)),
        directions(fields.weights.size()),
        inputs(fields.x.size(fields.x.ndim() - 1)),
        hidden(fields.hidden) {
    if (directions < 1 || directions > 2 || inputs < 1 || hidden < 1) {
      throw std::invalid_argument("a layer needs 1 or 2 directions, an input and a hidden unit.");
    }
  }

  Layer layer(int d) const {
    return {cell.traits,
            batch,
            inputs,
            hidden,
            d == 1,
            {fields_.x.data<float>("input", {batch.rows(), inputs}), inputs},
            weights_of<const float>(fields_.weights[d]),
            per_sequence<const float>(fields_.h0, "h0", d),
            per_sequence<const float>(cell.traits.has_c ? fields_.c0 : fields_.h0, "c0", d),
            per_sequence<const float>(fields_.masks, "masks", d),
            fields_.resets.optional<bool>("resets", {batch.rows()}),
            fields_.cell_clip,
            fields_.forget_bias};
  }

  template <class T>
  Weights<T> weights_of(const WeightsFields& given) const {
    auto part = [&](const Array& weight, const char* name, std::initializer_list<int64_t> shape) {
      T* data = weight.data<T>(name, shape);
      if (weight.ndim() != std::ssize(shape) || weight.size(0) != *shape.begin()) {
        throw std::invalid_argument(std::string(name) + " has the wrong shape.");
      }
      return data;
    };
    const int64_t rows = cell.traits.gates * hidden;
    const bool biased = given.input_bias || given.hidden_bias;
    return {part(given.input, "weight_ih", {rows, inputs}),
            part(given.hidden, "weight_hh", {rows, hidden}),
            biased ? part(given.input_bias, "bias_ih", {rows}) : nullptr,
            biased ? part(given.hidden_bias, "bias_hh", {rows}) : nullptr,
            given.peephole
                ? part(given.peephole, "weight_peephole", {cell.traits.peepholes, hidden})
                : nullptr};
  }

  // Direction d's part of [D, B, H].
  template <class T>
  Matrix<T> per_sequence(const Array& array, const char* name, int d, bool needed = false) const {
    if (!array && !needed) return {};
    return {array.data<T>(name, {directions, batch.size(), hidden}) + d * batch.size() * hidden,
            hidden};
  }

  // Direction d's part of [rows, D * count * H].
  template <class T>
  Matrix<T> per_token(const Array& array, const char* name, int d, int count,
                      bool needed = false) const {
    if (!array && !needed) return {};
    const int64_t width = count * hidden;
    return {array.data<T>(name, {batch.rows(), directions, width}) + d * width, directions * width};
  }

  // Zeroes the padding of a [rows, ...] result, given from its first column, before the loop.
  void prepare(Matrix<float> result, int threads) const {
    prefer_huge_pages(result.data, batch.rows() * result.stride * sizeof(float));
    batch.zero_padding(result.data, result.stride, threads);
  }

 private:
  const LayerFields& fields_;

 public:
  const Batch batch;
  const CompiledCell& cell;
  const int directions;
  const int64_t inputs, hidden;
};

void run_forward(LayerFields fields, ResultFields result, int threads) {
  const CheckedLayer checked(fields);
  const CellTraits& cell = checked.cell.traits;
  const auto& [output, h, c, states, gates] = result;
  for (int d = 0; d < checked.directions; ++d) {
    const Outputs outputs{checked.per_token<float>(output, "output", d, 1, true),
                          checked.per_token<float>(states, "states", d, 1),
                          checked.per_token<float>(gates, "gates", d, cell.saved_gates),
                          checked.per_sequence<float>(h, "h", d, true),
                          checked.per_sequence<float>(c, "c", d)};
    if (d == 0) {
      checked.prepare(outputs.output, threads);
      checked.prepare(outputs.states, threads);
    }
    checked.cell.forward(checked.layer(d), outputs, threads);
  }
}

void run_backward(LayerFields fields, UpstreamFields given, GradientsFields found, int threads) {
  const CheckedLayer checked(fields);
  const CellTraits& cell = checked.cell.traits;
  if (!checked.cell.backward) throw std::invalid_argument("this cell has no backward kernel.");
  const auto& [states, gates, output_grad, h_grad, c_grad, states_grad] = given;
  const auto& [x_grad, h0_grad, c0_grad, gate_grads, weight_grads] = found;
  for (int d = 0; d < checked.directions; ++d) {
    const Upstream upstream{
        checked.per_token<const float>(states, "states", d, 1, true),
        checked.per_token<const float>(gates, "gates", d, cell.saved_gates, true),
        checked.per_token<const float>(output_grad, "output_grad", d, 1),
        checked.per_token<const float>(states_grad, "states_grad", d, 1),
        checked.per_sequence<const float>(h_grad, "h_grad", d),
        checked.per_sequence<const float>(c_grad, "c_grad", d)};
    const Gradients gradients{
        {x_grad.optional<float>("x_grad", {checked.batch.rows(), checked.inputs}), checked.inputs},
        weight_grads.empty() ? Weights<float>{} : checked.weights_of<float>(weight_grads.at(d)),
        checked.per_sequence<float>(h0_grad, "h0_grad", d, true),
        checked.per_sequence<float>(c0_grad, "c0_grad", d, cell.has_c),
        checked.per_token<float>(gate_grads, "gate_grads", d, cell.gates)};
    if (d == 0) {
      checked.prepare(gradients.x, threads);
      checked.prepare(gradients.gates, threads);
    }
    checked.cell.backward(checked.layer(d), upstream, gradients, threads);
  }
}

}  // namespace
}  // namespace padless::recurrent

namespace padless {

void bind_frozen_recurrent(nb::module_& m);

void bind_recurrent(nb::module_& m) {
  bind_frozen_recurrent(m);
  def_kernel(m, "recurrent_forward", recurrent::run_forward);
  def_kernel(m, "recurrent_backward", recurrent::run_backward);
}

}  // namespace padless
