// The GRU, with its reset gate after the recurrent product, as in torch, or before it. Its gates
// are r, z and n. The fourth slot is n's recurrent product, which is saved if the reset comes after
// it.
#include "recurrent/cell.h"

namespace padless::recurrent {

template <bool ResetBefore>
struct GruArithmetic {
  using Slots = Floats[4];

  static PADLESS_INLINE Floats reset(Floats slot) { return sigmoid(slot); }

  static PADLESS_INLINE void forward(Slots& slots, Floats& h, const Options<0>&) {
    auto& [r, z, n, product] = slots;
    if (!ResetBefore) r = reset(r);
    z = sigmoid(z);
    n = tanh(n + (ResetBefore ? product : r * product));
    h = (1 - z) * n + z * h;
  }

  static PADLESS_INLINE void backward(Slots& slots, Floats, Floats before, Floats dh,
                                      Floats& dstate, const Options<0>&) {
    const Floats r = slots[0], z = slots[1], n = slots[2], product = slots[3];
    dh += dstate;
    slots[1] = dh * (before - n) * z * (1 - z);
    slots[2] = dh * (1 - z) * (1 - n * n);
    slots[3] = ResetBefore ? slots[2] : slots[2] * r;
    if (!ResetBefore) slots[0] = reset_backward(r, product, slots[2]);
    dstate = dh * z;
  }

  // The gradient of slot 0, from that of r * scaled.
  static PADLESS_INLINE Floats reset_backward(Floats r, Floats scaled, Floats grad) {
    return grad * scaled * r * (1 - r);
  }
};

struct Gru : GruArithmetic<false> {
  static constexpr CellTraits kTraits{
      .name = "gru", .gates = 3, .summed_gates = 2, .saved_gates = 4};
};

struct GruResetBefore : GruArithmetic<true> {
  static constexpr CellTraits kTraits{
      .name = "gru_reset_before", .gates = 3, .summed_gates = 2, .reset_before = true};
};

template CompiledCell compile_cell<Gru>();
template CompiledCell compile_cell<GruResetBefore>();

}  // namespace padless::recurrent
