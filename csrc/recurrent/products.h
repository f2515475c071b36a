// One member's part of the products with a layer's weights, which it packs if that pays.
#pragma once

#include "recurrent/threads.h"

namespace padless::recurrent {

// The left operand of forward products. It is quantized only for a layer with int8 weights.
struct Operand {
  int64_t rows;
  Matrix<const float> floats;
  int8::Rows quantized;
};

// Makes operands. Each is valid until the next is made.
class Operands {
 public:
  Operands(Worker& worker, const Layer& layer);
  Operand operator()(int64_t rows, Matrix<const float> a, int64_t depth) const;

 private:
  int8::Rows quantized_;
};

// Multiplies by the transpose of one member's rows of some gates' weights. The g-th of those gates
// lands in the columns from g * units.padded() on.
class ForwardProduct {
 public:
  // `weight` has `height` rows for each gate. It is not read if it is `frozen` already.
  ForwardProduct(Worker& worker, Matrix<const float> weight, const PackedWeight* frozen,
                 int64_t height, int first_gate, int gates);

  // Packs every `parts`-th panel.
  void pack(int part, int parts) const;

  void operator()(const Operand& a, Matrix<float> c, Matrix<const float> start,
                  bool backwards) const;

 private:
  Matrix<const float> weight_;
  const PackedWeight* frozen_;
  int64_t height_;
  Share units_;
  int first_gate_, gates_;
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
