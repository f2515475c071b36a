// The forward time loop, for every cell and layout.
//
// A chunk of steps starts with one product for all its inputs. Each step then adds the recurrent
// product and applies the cell, while the slots are still in cache. A projection comes last.
#pragma once

#include "recurrent/products.h"
#include "recurrent/step.h"

namespace padless::recurrent {

template <class Cell>
class ForwardLoop {
  static constexpr CellTraits kCell = Cell::kTraits;
  static constexpr int kSlots = kCell.slots();

 public:
  ForwardLoop(Worker& worker, const Layer& layer, const Outputs& outputs)
      : worker_(worker),
        layer_(layer),
        outputs_(outputs),
        units_(layer.hidden, worker.member, worker.plan.members),
        h_units_(layer.h_size(), worker.member, worker.plan.members),
        width_(units_.padded()),
        operand_(worker, layer),
        input_product_(worker, {layer.weights.input, layer.inputs}, frozen(&PackedWeights::input),
                       layer.hidden, 0, kCell.gates),
        summed_product_(worker, {layer.weights.hidden, layer.hidden},
                        frozen(&PackedWeights::hidden), layer.hidden, 0, kCell.summed_gates),
        separate_product_(worker, {layer.weights.hidden, layer.hidden},
                          frozen(&PackedWeights::hidden), layer.hidden, kCell.summed_gates,
                          kCell.separate_gates()),
        projection_(worker, {}, frozen(&PackedWeights::projection), layer.proj_size, 0, 1) {
    const ThreadPlan& plan = worker.plan;
    const int64_t widest = Share::widest(layer.hidden, plan.members);
    bias_ = worker.local.take(kSlots * widest);
    x_ = worker.local.take(plan.chunk_tokens, layer.inputs);
    slots_ = worker.local.take(plan.chunk_tokens, kSlots * widest);
    h_ = worker.local.take(plan.block_sequences, Share::widest(layer.h_size(), plan.members));
    state_ = worker.local.take(plan.block_sequences, widest);
    for (auto& masked_h : masked_h_)
      masked_h = worker.team_memory.take(plan.block_sequences, layer.h_size());
    if (kCell.reset_before) reset_h_ = worker.team_memory.take(plan.block_sequences, layer.hidden);
    if (layer.proj_size) unprojected_ = worker.team_memory.take(plan.block_sequences, layer.hidden);
  }

  void run() {
    for (const ForwardProduct* product : {&input_product_, &summed_product_, &separate_product_}) {
      product->pack(worker_.team, worker_.plan.teams());
    }
    sum_biases();
    if (worker_.plan.pack) worker_.sync_all();
    segments::for_blocks(worker_.sequences(layer_.batch),
                         [&](Sequences block) { run_block(block); });
  }

 private:
  const PackedWeight* frozen(PackedWeight PackedWeights::* which) const {
    return layer_.packed ? &(layer_.packed->*which) : nullptr;
  }

  void sum_biases() {
    const auto& weights = layer_.weights;
    std::fill_n(bias_, kSlots * width_, 0.f);
    for (int gate = 0; weights.input_bias && gate < kCell.gates; ++gate) {
      float* input_slot = bias_ + gate * width_;
      float* hidden_slot = bias_ + kCell.recurrent_slot(gate) * width_;
      const int64_t first = gate * layer_.hidden + units_.begin;
      for (int64_t u = 0; u < units_.size(); ++u) input_slot[u] = weights.input_bias[first + u];
      for (int64_t u = 0; u < units_.size(); ++u) hidden_slot[u] += weights.hidden_bias[first + u];
    }
    if constexpr (kCell.forget_gate >= 0) {
      for (int64_t u = 0; u < width_; ++u)
        bias_[kCell.forget_gate * width_ + u] += layer_.forget_bias;
    }
  }

  void run_block(Sequences block) {
    for (size_t j = 0; j < block.size(); ++j) {
      copy_padded(h_[j], at(layer_.h0, block[j].index, h_units_.begin), h_units_.size());
      copy_padded(state_[j], at(layer_.state0, block[j].index, units_.begin), units_.size());
    }
    Chunk chunk;
    segments::ChunkIterator chunks(layer_.batch, block, layer_.resets, layer_.reverse, false);
    while (chunks.next(chunk)) {
      gather_inputs(layer_, chunk, 0, chunk.size(), x_);
      input_product_(operand_(chunk.size(), x_, layer_.inputs), slots_, {bias_, 0}, false);
      for (int s = 0; s < chunk.steps; ++s) {
        const int first = chunk.first[s], count = chunk.first[s + 1] - first;
        step(block.first(count), chunk.tokens + first, slots_.from(first, 0));
      }
    }
    for (size_t j = 0; j < block.size(); ++j) {
      std::copy_n(h_[j], h_units_.size(), at(outputs_.h, block[j].index, h_units_.begin));
      if (float* state = at(outputs_.state, block[j].index, units_.begin)) {
        std::copy_n(state_[j], units_.size(), state);
      }
    }
  }

  void step(Sequences running, const Token* tokens, Matrix<float> slots) {
    const int64_t count = running.size();
    odd_ = !odd_;
    const Matrix<float> masked_h = masked_h_[odd_];
    for (int64_t j = 0; j < count; ++j) {
      if (tokens[j].reset) {
        std::fill_n(h_[j], h_units_.padded(), 0.f);
        std::fill_n(state_[j], width_, 0.f);
      }
      apply_mask(h_[j], at(layer_.masks, running[j].index, h_units_.begin),
                 masked_h[j] + h_units_.begin);
    }
    worker_.sync_team();
    Operand seen = operand_(count, masked_h, layer_.h_size());
    summed_product_(seen, slots, slots, odd_);
    if constexpr (kCell.reset_before) {
      for (int64_t j = 0; j < count; ++j) {
        apply_reset(slots[j], masked_h[j] + units_.begin, reset_h_[j] + units_.begin);
      }
      worker_.sync_team();
      seen = operand_(count, reset_h_, layer_.hidden);
    }
    if constexpr (kCell.separate_gates() > 0) {
      const int64_t column = kCell.gates * width_;
      separate_product_(seen, slots.from(0, column), {bias_ + column, 0}, odd_);
    }
    const bool projects = kCell.has_c && layer_.proj_size;
    for (int64_t j = 0; j < count; ++j) {
      float* h = projects ? unprojected_[j] + units_.begin : h_[j];
      float* output = projects ? h : outputs_.output[tokens[j].row] + units_.begin;
      apply_cell(slots[j], h, state_[j], output, tokens[j].row);
    }
    if (projects) project(count, tokens);
  }

  void project(int64_t count, const Token* tokens) const {
    worker_.sync_team();
    projection_(operand_(count, unprojected_, layer_.hidden), h_, {}, odd_);
    for (int64_t j = 0; j < count; ++j) {
      std::copy_n(h_[j], h_units_.size(), outputs_.output[tokens[j].row] + h_units_.begin);
    }
  }

  void apply_mask(const float* h, const float* mask, float* masked_h) const {
    for_vectors<float>(0, h_units_.size(), [=](int64_t u, auto lanes) {
      store(masked_h + u, mask ? load(h + u) * load(mask + u, lanes) : load(h + u));
    });
  }

  void apply_reset(float* slot, const float* masked_h, float* reset_h) const {
    for (int64_t u = 0; u < width_; u += kWidth) {
      Floats r = Cell::reset(load(slot + u));
      store(slot + u, r);
      store(reset_h + u, r * load(masked_h + u));
    }
  }

  PADLESS_INLINE void apply_cell(const float* in, float* h, float* state, float* output,
                                 int64_t row) const {
    const Layer layer = layer_;  // a copy, so that the stores below cannot alias it
    const int64_t width = width_, begin = units_.begin;
    float* states = at(outputs_.states, row, begin);
    float* gates = at(outputs_.gates, row, begin);
    for_vectors<float>(0, units_.size(), [&](int64_t u, auto lanes) __attribute__((always_inline)) {
      Floats slots[kSlots];
      for (int s = 0; s < kSlots; ++s) slots[s] = load(in + s * width + u);
      Floats new_state = load(state + u);
      Cell::forward(slots, new_state, Options<kCell.peepholes>(layer, begin + u, lanes));
      store(state + u, new_state);
      if constexpr (kCell.has_c) {
        store(h + u, slots[kCell.output_gate]);
      } else {
        store(h + u, new_state);
        store(output + u, new_state, lanes);
      }
      if (states) store(states + u, new_state, lanes);
      if (gates) {
        for (int s = 0; s < kCell.saved_gates; ++s)
          store(gates + s * layer.hidden + u, slots[s], lanes);
      }
    });
    // In a pass of its own, because the processor overlaps short chains better than long ones.
    if constexpr (kCell.has_c) {
      for_vectors<float>(0, units_.size(), [&](int64_t u, auto lanes) {
        const Floats new_h = Cell::output(load(state + u), load(h + u));
        store(h + u, new_h);
        store(output + u, new_h, lanes);
      });
    }
  }

  const Worker& worker_;
  const Layer& layer_;
  const Outputs& outputs_;
  const Share units_, h_units_;  // they differ only with a projection
  const int64_t width_;          // of one slot
  const Operands operand_;
  const ForwardProduct input_product_, summed_product_, separate_product_, projection_;
  float* bias_;              // for each slot
  Matrix<float> x_, slots_;  // a row for each token of the chunk
  Matrix<float> h_, state_;  // a row for each sequence of the block; this member's units
  // The team's exchange buffers: h times its dropout mask, with every member's units. There are
  // two, so that one member can write the next step's while another still reads this step's.
  Matrix<float> masked_h_[2];
  Matrix<float> reset_h_;      // r * masked_h
  Matrix<float> unprojected_;  // the cell's output, before the projection
  bool odd_ = false;
};

}  // namespace padless::recurrent
