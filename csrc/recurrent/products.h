// One member's part of the products with a layer's weights, which it packs if that pays.
#pragma once

#include "recurrent/threads.h"

namespace padless::recurrent {

// Multiplies by the transpose of one member's rows of some gates' weights. Gate g's units land in
// the columns from g * units.padded() on.
class ForwardProduct {
 public:
  ForwardProduct(Worker& worker, const Layer& layer, const float* weight, int64_t depth, int gates)
      : weight_{weight, depth},
        hidden_(layer.hidden),
        units_(layer.hidden, worker.member, worker.plan.members),
        gates_(gates) {
    int64_t widest = gates * Share::widest(hidden_, worker.plan.members);
    if (worker.plan.pack) packed_ = worker.member_memory.take(packed_size(depth, widest));
  }

  // Packs every `parts`-th panel.
  void pack(int part, int parts) const {
    for (int64_t column = 0; packed_ && column < gates_ * units_.padded(); column += kWidth) {
      if (column / kPanel % parts != part) continue;
      int64_t gate = column / units_.padded(), unit = units_.begin + column % units_.padded();
      pack_transposed(weight_.from(gate * hidden_ + unit, 0), units_.end - unit, weight_.stride,
                      packed_, column);
    }
  }

  void operator()(int64_t rows, Matrix<const float> a, Matrix<float> c, Matrix<const float> start,
                  bool backwards) const {
    const int64_t depth = weight_.stride, width = units_.padded();
    if (packed_) {
      return multiply(rows, gates_ * width, depth, Left::rows(a), Right::packed(packed_, depth), c,
                      start, backwards);
    }
    for (int i = 0; i < gates_; ++i) {
      int gate = backwards ? gates_ - 1 - i : i;
      multiply_unpacked(rows, units_.size(), depth, a,
                        weight_.from(gate * hidden_ + units_.begin, 0), c.from(0, gate * width),
                        start.from(0, gate * width), backwards);
    }
  }

 private:
  Matrix<const float> weight_;
  int64_t hidden_;
  Share units_;
  int gates_;
  float* packed_ = nullptr;
};

// Multiplies the slots' gradients by one member's columns of a weight [G * H, total].
class BackwardProduct {
 public:
  BackwardProduct(Worker& worker, const Layer& layer, const float* weight, int64_t total)
      : weight_{weight, total},
        hidden_(layer.hidden),
        slot_(round_up(hidden_, kWidth)),
        depth_(layer.cell.gates * slot_),
        columns_(total, worker.member, worker.plan.members) {
    if (worker.plan.pack || hidden_ % kWidth || total % kWidth) {
      packed_ =
          worker.member_memory.take(packed_size(depth_, Share::widest(total, worker.plan.members)));
    }
  }

  void pack(int part, int parts) const {
    for (int64_t k = depth_ * part / parts; packed_ && k < depth_ * (part + 1) / parts; ++k) {
      const int64_t gate = k / slot_, unit = k % slot_;
      const bool real = unit < hidden_;
      pack_row(weight_[gate * hidden_ + (real ? unit : 0)] + columns_.begin,
               real ? columns_.size() : 0, packed_, k, depth_, columns_.padded());
    }
  }

  // c = start + a times the rows of `gates` gates from `first` on.
  void operator()(int64_t rows, Matrix<const float> a, int first, int gates, Matrix<float> c,
                  Matrix<const float> start, bool backwards) const {
    Right right =
        packed_ ? Right::packed(packed_, depth_) : Right::rows(weight_.from(0, columns_.begin));
    multiply(rows, columns_.padded(), gates * slot_, Left::rows(a), right.from_row(first * slot_),
             c, start, backwards);
  }

  const Share& columns() const { return columns_; }

 private:
  Matrix<const float> weight_;
  int64_t hidden_, slot_, depth_;
  Share columns_;
  float* packed_ = nullptr;
};

}  // namespace padless::recurrent
