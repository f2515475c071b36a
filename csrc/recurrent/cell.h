// What the time loops ask of a cell. Each cell is a struct in its own file in cells/, which ends by
// instantiating `compile_cell` on it, and is listed in cells/registry.cpp.
//
// A step's pre-activations lie in slots of H numbers. Slot g < gates holds gate g's input product,
// and for the first `summed_gates` its recurrent product too. Each other gate's recurrent product
// has a slot of its own, after those. Biases come with their products.
//
// A cell's functions are static, and work on one vector of hidden units. The state is c if the cell
// has one, or else h.
//
//   kTraits
//   forward(slots, state, options)
//       Updates the state, and leaves the gates to save in the first `saved_gates` slots.
//   backward(slots, state, before, dh, dstate, options)
//       Turns the saved gates into the slots' gradients. `before` is the state one step earlier.
//       `dstate` comes in as the state's gradient and leaves as that of `before`, without what
//       passes through the recurrent products. If the state is h, its gradient is dh + dstate.
//       A cell without it serves only frozen layers.
//
// And where its traits say so:
//
//   has_c         output(c, saved gate `output_gate`) gives h.
//   peepholes     peephole_terms(the slots' gradients, state, before) gives an array of what the
//                 token adds to each peephole's gradient.
//   reset_before  reset(slot 0) gives r, and reset_backward(r, h, gradient of r * h) gives the
//                 gradient of slot 0. The loops call them between the two recurrent products, so
//                 `forward` finds r in slot 0, and `backward` must leave it there.
#pragma once

#include "core/activations.h"
#include "recurrent/backward.h"
#include "recurrent/forward.h"

namespace padless::recurrent {

template <class Cell>
CompiledCell compile_cell() {
  constexpr CellTraits kTraits = Cell::kTraits;
  static_assert(0 < kTraits.summed_gates && kTraits.summed_gates <= kTraits.gates);
  static_assert(kTraits.saved_gates <= kTraits.slots());
  static_assert(kTraits.has_c == (kTraits.output_gate >= 0));
  static_assert(kTraits.output_gate < kTraits.saved_gates && kTraits.forget_gate < kTraits.gates);
  CompiledCell compiled{kTraits, nullptr, nullptr};
  compiled.forward = [](const Layer& layer, const Outputs& outputs, int threads) {
    run_workers<ForwardLoop<Cell>>(layer, threads, 1, outputs);
  };
  if constexpr (requires { &Cell::backward; }) {
    compiled.backward = [](const Layer& layer, const Upstream& upstream, const Gradients& gradients,
                           int threads) {
      run_workers<BackwardLoop<Cell>>(layer, threads, 2, upstream, gradients);
    };
  }
  return compiled;
}

}  // namespace padless::recurrent
