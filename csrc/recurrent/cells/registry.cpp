// The list of cells. recurrent/cell.h says how to write one.
#include "recurrent/layer.h"

namespace padless::recurrent {

static const CompiledCell kCells[] = {
    compile_cell<struct Lstm>(),           compile_cell<struct Gru>(),
    compile_cell<struct GruResetBefore>(), compile_cell<struct RnnTanh>(),
    compile_cell<struct RnnRelu>(),
};

const CompiledCell& find_cell(std::string_view name) {
  for (const CompiledCell& cell : kCells) {
    if (cell.traits.name == name) return cell;
  }
  throw std::invalid_argument("no cell is named " + std::string(name) + ".");
}

}  // namespace padless::recurrent
