// The LSTM. Its gates are i, f, g and o, and its peepholes those of i, f and o.
#include "recurrent/cell.h"

namespace padless::recurrent {

struct Lstm {
  static constexpr CellTraits kTraits{.name = "lstm",
                                      .gates = 4,
                                      .has_c = true,
                                      .output_gate = 3,
                                      .forget_gate = 1,
                                      .peepholes = 3};
  using Slots = Floats[kTraits.slots()];

  static PADLESS_INLINE void forward(Slots& slots, Floats& c, const Options<3>& options) {
    auto& [i, f, g, o] = slots;
    if (options.has_peephole) {
      i += options.peephole[0] * c;
      f += options.peephole[1] * c;
    }
    i = sigmoid(i);
    f = sigmoid(f);
    g = tanh(g);
    c = f * c + i * g;
    if (options.cell_clip > 0) c = clamp(c, -options.cell_clip, options.cell_clip);
    o = sigmoid(options.has_peephole ? o + options.peephole[2] * c : o);
  }

  static PADLESS_INLINE Floats output(Floats c, Floats o) { return o * tanh(c); }

  static PADLESS_INLINE void backward(Slots& slots, Floats c, Floats before, Floats dh, Floats& dc,
                                      const Options<3>& options) {
    const Floats i = slots[0], f = slots[1], g = slots[2], o = slots[3], squashed = tanh(c);
    slots[3] = dh * squashed * o * (1 - o);
    dc += dh * o * (1 - squashed * squashed);
    if (options.has_peephole) dc += slots[3] * options.peephole[2];
    if (options.cell_clip > 0) {
      Floats unclipped = f * before + i * g;
      dc = clamp(unclipped, -options.cell_clip, options.cell_clip) == unclipped ? dc : Floats{};
    }
    slots[0] = dc * g * i * (1 - i);
    slots[1] = dc * before * f * (1 - f);
    slots[2] = dc * i * (1 - g * g);
    dc *= f;
    if (options.has_peephole) dc += slots[0] * options.peephole[0] + slots[1] * options.peephole[1];
  }

  static PADLESS_INLINE std::array<Floats, 3> peephole_terms(const Slots& grads, Floats c,
                                                             Floats before) {
    return {grads[0] * before, grads[1] * before, grads[3] * c};
  }
};

template CompiledCell compile_cell<Lstm>();

}  // namespace padless::recurrent
