// Each cell's arithmetic, on one vector of hidden units. The time loops do everything else.
//
// A step has four slots. The input product fills the first kGates, and the recurrent product adds
// to the first kJoined. A GRU's candidate takes a second recurrent product, which goes in slot 3.
// `forward` turns the slots into the gates that are saved, and `backward` turns those into the
// slots' gradients.
#pragma once

#include "core/activations.h"
#include "recurrent/layer.h"

namespace padless::recurrent {

using Slots = Floats[4];

// The options, with the peepholes of the units at hand.
struct Options {
  bool has_peephole;
  Floats peephole[3];
  float cell_clip;

  template <class Lanes>
  PADLESS_INLINE Options(const Layer& layer, int64_t unit, Lanes lanes)
      : has_peephole(layer.weights.peephole), peephole{}, cell_clip(layer.cell_clip) {
    for (int i = 0; has_peephole && i < 3; ++i) {
      peephole[i] = load(layer.weights.peephole + i * layer.hidden + unit, lanes);
    }
  }
};

struct Lstm {
  static constexpr int kGates = 4, kJoined = 4, kSaved = 4;
  static constexpr bool kResetBefore = false;

  static PADLESS_INLINE void forward(Slots& slots, Floats& c, const Options& options) {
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

  // A step's h, from its state and the last of its saved gates.
  static PADLESS_INLINE Floats output(Floats c, Floats o) { return o * tanh(c); }

  // `dc` comes in as the gradient of `c` and leaves as that of `before`, the c one step earlier.
  static PADLESS_INLINE void backward(Slots& slots, Floats c, Floats before, Floats dh, Floats& dc,
                                      const Options& options) {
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
};

// With the reset before the product, r is needed between the two products. The time loops then
// call `reset` and `reset_backward` there, and slot 0 holds r itself in `forward` and `backward`.
template <bool ResetBefore>
struct Gru {
  static constexpr int kGates = 3, kJoined = 2, kSaved = ResetBefore ? 3 : 4;
  static constexpr bool kResetBefore = ResetBefore;

  static PADLESS_INLINE Floats reset(Floats slot) { return sigmoid(slot); }

  static PADLESS_INLINE void forward(Slots& slots, Floats& h, const Options&) {
    auto& [r, z, n, product] = slots;
    if (!ResetBefore) r = reset(r);
    z = sigmoid(z);
    n = tanh(n + (ResetBefore ? product : r * product));
    h = (1 - z) * n + z * h;
  }

  static PADLESS_INLINE Floats output(Floats h, Floats) { return h; }

  // The gradient of h arrives in two parts. `direct` leaves as the part that skips the products.
  static PADLESS_INLINE void backward(Slots& slots, Floats, Floats before, Floats dh,
                                      Floats& direct, const Options&) {
    const Floats r = slots[0], z = slots[1], n = slots[2], product = slots[3];
    dh += direct;
    slots[1] = dh * (before - n) * z * (1 - z);
    slots[2] = dh * (1 - z) * (1 - n * n);
    slots[3] = ResetBefore ? slots[2] : slots[2] * r;
    if (!ResetBefore) slots[0] = reset_backward(r, product, slots[2]);
    direct = dh * z;
  }

  // The gradient of slot 0, from that of r * scaled.
  static PADLESS_INLINE Floats reset_backward(Floats r, Floats scaled, Floats grad) {
    return grad * scaled * r * (1 - r);
  }
};

// Calls body(Cell{}) with the cell of this kind.
template <class Body>
void with_cell(Kind kind, Body body) {
  switch (kind) {
    case Kind::kLstm:
      return body(Lstm{});
    case Kind::kGru:
      return body(Gru<false>{});
    case Kind::kGruResetBefore:
      return body(Gru<true>{});
  }
}

}  // namespace padless::recurrent
