#include "recurrent/products.h"

namespace padless::recurrent {
namespace {

// c = start + a w^T for `columns` of w's, from `first` on. Both are multiples of kWidth.
void multiply_frozen(const Operand& a, const PackedWeight& w, int64_t first, int64_t columns,
                     Matrix<float> c, Matrix<const float> start, bool backwards) {
  if (!w.floats) {
    return int8::multiply(a.rows, first, columns, a.quantized, w.int8, c, start, backwards);
  }
  auto part = [&](int64_t from, int64_t count) {
    const int64_t column = first + from;
    const float* panel = w.floats + column / kPanel * kPanel * w.depth + column % kPanel;
    multiply(a.rows, count, w.depth, Left::rows(a.floats), Right::packed(panel, w.depth),
             c.from(0, from), start.data ? start.from(0, from) : start, backwards);
  };
  // The weights were packed for any number of threads, so a share may start within a panel.
  const int64_t head = std::min(columns, round_up(first, kPanel) - first);
  if (head) part(0, head);
  part(head, columns - head);
}

}  // namespace

Operands::Operands(Worker& worker, const Layer& layer) {
  if (!layer.is_int8()) return;
  const int64_t rows = worker.plan.chunk_tokens, depth = std::max(layer.inputs, layer.hidden);
  const Matrix<float> values = worker.local.take(rows, ceil_div(depth, sizeof(float)));
  float* scales = worker.local.take(rows * sizeof(int8::RowScale) / sizeof(float));
  quantized_ = {{reinterpret_cast<int8_t*>(values.data), values.stride * int(sizeof(float))},
                reinterpret_cast<int8::RowScale*>(scales)};
}

Operand Operands::operator()(int64_t rows, Matrix<const float> a, int64_t depth) const {
  for (int64_t i = 0; quantized_.scales && i < rows; ++i) {
    quantized_.scales[i] = int8::quantize_row(a[i], depth, quantized_.values[i]);
  }
  return {rows, a, quantized_};
}

ForwardProduct::ForwardProduct(Worker& worker, Matrix<const float> weight,
                               const PackedWeight* frozen, int64_t height, int first_gate,
                               int gates)
    : weight_(weight),
      frozen_(frozen),
      height_(height),
      units_(height, worker.member, worker.plan.members),
      first_gate_(first_gate),
      gates_(gates) {
  const int64_t widest = gates * Share::widest(height, worker.plan.members);
  if (worker.plan.pack) packed_ = worker.member_memory.take(packed_size(weight.stride, widest));
}

void ForwardProduct::pack(int part, int parts) const {
  for (int64_t column = 0; packed_ && column < gates_ * units_.padded(); column += kWidth) {
    if (column / kPanel % parts != part) continue;
    const int64_t gate = first_gate_ + column / units_.padded();
    const int64_t unit = units_.begin + column % units_.padded();
    pack_transposed(weight_.from(gate * height_ + unit, 0), units_.end - unit, weight_.stride,
                    packed_, column);
  }
}

void ForwardProduct::operator()(const Operand& a, Matrix<float> c, Matrix<const float> start,
                                bool backwards) const {
  const int64_t depth = weight_.stride, width = units_.padded();
  if (width == 0) return;
  if (packed_) {
    return multiply(a.rows, gates_ * width, depth, Left::rows(a.floats),
                    Right::packed(packed_, depth), c, start, backwards);
  }
  if (frozen_ && width == frozen_->gate_columns) {
    return multiply_frozen(a, *frozen_, first_gate_ * width, gates_ * width, c, start, backwards);
  }
  for (int i = 0; i < gates_; ++i) {
    const int g = backwards ? gates_ - 1 - i : i, gate = first_gate_ + g;
    const Matrix<const float> from = start.data ? start.from(0, g * width) : start;
    if (frozen_) {
      multiply_frozen(a, *frozen_, gate * frozen_->gate_columns + units_.begin, width,
                      c.from(0, g * width), from, backwards);
    } else {
      multiply_unpacked(a.rows, units_.size(), depth, a.floats,
                        weight_.from(gate * height_ + units_.begin, 0), c.from(0, g * width), from,
                        backwards);
    }
  }
}

}  // namespace padless::recurrent
