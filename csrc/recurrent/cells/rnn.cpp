// Elman's cell, with a tanh or a ReLU, for frozen layers. Training fuses it with `scan`.
#include "recurrent/cell.h"

namespace padless::recurrent {

struct RnnTanh {
  static constexpr CellTraits kTraits{.name = "rnn_tanh", .gates = 1};

  static PADLESS_INLINE void forward(Floats (&slots)[1], Floats& h, const Options<0>&) {
    h = slots[0] = tanh(slots[0]);
  }
};

struct RnnRelu {
  static constexpr CellTraits kTraits{.name = "rnn_relu", .gates = 1};

  static PADLESS_INLINE void forward(Floats (&slots)[1], Floats& h, const Options<0>&) {
    h = slots[0] = at_least(slots[0], 0);
  }
};

template CompiledCell compile_cell<RnnTanh>();
template CompiledCell compile_cell<RnnRelu>();

}  // namespace padless::recurrent
