// From the tuples of ops/recurrent/_layer.py to checked pointers, one direction at a time.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../scratch.h"
#include "layer.h"

namespace padless::recurrent {
namespace {

using Name = std::string_view;
using LayerFields = std::tuple<Array, std::vector<Array>, Array, Array, Array, Array, Array, Name,
                               int64_t, int64_t, Name, int, float, float>;

Kind read_kind(Name cell) {
  if (cell == "lstm") return Kind::kLstm;
  if (cell == "gru") return Kind::kGru;
  if (cell == "gru_reset_before") return Kind::kGruResetBefore;
  throw std::invalid_argument("no cell is named " + std::string(cell) + ".");
}

class Call {
 public:
  explicit Call(const LayerFields& fields)
      : fields_(fields),
        batch(std::get<7>(fields), std::get<8>(fields), std::get<0>(fields), std::get<4>(fields)),
        kind(read_kind(std::get<10>(fields))),
        directions(std::get<11>(fields)),
        gates(kind == Kind::kLstm ? 4 : 3),
        saved_gates(kind == Kind::kGruResetBefore ? 3 : 4),
        inputs(std::get<1>(fields).at(0).size(1)),
        hidden(std::get<1>(fields).at(1).size(1)) {
    if (directions < 1 || directions > 2 || inputs < 1 || hidden < 1) {
      throw std::invalid_argument("a layer needs 1 or 2 directions, an input and a hidden unit.");
    }
  }

  Layer layer(int d) const {
    const auto& [x, weights, h0, c0, index, resets, masks, layout, count, longest, cell, both,
                 cell_clip, forget_bias] = fields_;
    return {kind,
            batch,
            inputs,
            hidden,
            d == 1,
            {x.data<float>("input", {batch.rows(), inputs}), inputs},
            weights_of<const float>(weights, d),
            per_sequence<const float>(h0, "h0", d),
            per_sequence<const float>(kind == Kind::kLstm ? c0 : h0, "c0", d),
            per_sequence<const float>(masks, "masks", d),
            resets.optional<bool>("resets", {batch.rows()}),
            cell_clip,
            kind == Kind::kLstm ? forget_bias : 0};
  }

  template <class T>
  Weights<T> weights_of(const std::vector<Array>& all, int d) const {
    const size_t count = std::get<1>(fields_).size() / directions;
    auto part = [&](size_t i, const char* name, int64_t rows, int64_t columns) {
      const Array& weight = all.at(d * count + i);
      if (weight.size(0) != rows)
        throw std::invalid_argument(std::string(name) + " has the wrong shape.");
      return weight.data<T>(name, {rows, columns});
    };
    return {part(0, "weight_ih", gates * hidden, inputs),
            part(1, "weight_hh", gates * hidden, hidden),
            count >= 4 ? part(2, "bias_ih", gates * hidden, 1) : nullptr,
            count >= 4 ? part(3, "bias_hh", gates * hidden, 1) : nullptr,
            count % 2 ? part(count - 1, "weight_peephole", 3, hidden) : nullptr};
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

  // Readies a result that has a row for each token, given from its first column.
  void prepare(Matrix<float> result, int threads) const {
    prefer_huge_pages(result.data, batch.rows() * result.stride * sizeof(float));
    batch.zero_padding(result.data, result.stride, threads);
  }

 private:
  const LayerFields& fields_;

 public:
  const Batch batch;
  const Kind kind;
  const int directions, gates, saved_gates;
  const int64_t inputs, hidden;
};

void run_forward(LayerFields fields, std::array<Array, 5> result, int threads) {
  const Call call(fields);
  const auto& [output, h, c, states, gates] = result;
  for (int d = 0; d < call.directions; ++d) {
    const Outputs outputs{call.per_token<float>(output, "output", d, 1, true),
                          call.per_token<float>(states, "states", d, 1),
                          call.per_token<float>(gates, "gates", d, call.saved_gates),
                          call.per_sequence<float>(h, "h", d, true),
                          call.per_sequence<float>(c, "c", d)};
    if (d == 0) {
      call.prepare(outputs.output, threads);
      call.prepare(outputs.states, threads);
    }
    forward(call.layer(d), outputs, threads);
  }
}

void run_backward(LayerFields fields, std::array<Array, 6> given, std::array<Array, 4> found,
                  std::vector<Array> weight_grads, int threads) {
  const Call call(fields);
  const auto& [states, gates, output_grad, h_grad, c_grad, states_grad] = given;
  const auto& [x_grad, h0_grad, c0_grad, gate_grads] = found;
  for (int d = 0; d < call.directions; ++d) {
    const Upstream upstream{call.per_token<const float>(states, "states", d, 1, true),
                            call.per_token<const float>(gates, "gates", d, call.saved_gates, true),
                            call.per_token<const float>(output_grad, "output_grad", d, 1),
                            call.per_token<const float>(states_grad, "states_grad", d, 1),
                            call.per_sequence<const float>(h_grad, "h_grad", d),
                            call.per_sequence<const float>(c_grad, "c_grad", d)};
    const Gradients gradients{
        {x_grad.optional<float>("x_grad", {call.batch.rows(), call.inputs}), call.inputs},
        weight_grads.empty() ? Weights<float>{} : call.weights_of<float>(weight_grads, d),
        call.per_sequence<float>(h0_grad, "h0_grad", d, true),
        call.per_sequence<float>(c0_grad, "c0_grad", d, call.kind == Kind::kLstm),
        call.per_token<float>(gate_grads, "gate_grads", d, call.gates)};
    if (d == 0) {
      call.prepare(gradients.x, threads);
      call.prepare(gradients.gates, threads);
    }
    backward(call.layer(d), upstream, gradients, threads);
  }
}

}  // namespace
}  // namespace padless::recurrent

namespace padless {

void bind_recurrent(nb::module_& m) {
  def_kernel(m, "recurrent_forward", recurrent::run_forward);
  def_kernel(m, "recurrent_backward", recurrent::run_backward);
}

}  // namespace padless
