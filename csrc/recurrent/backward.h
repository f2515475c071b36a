// The backward time loop, for every cell and layout.
//
// Each step turns its saved gates into the slots' gradients and carries those through the recurrent
// weights. A chunk of steps ends with the products for x and for the weights, so the slots'
// gradients never leave the cache.
#pragma once

#include "recurrent/products.h"
#include "recurrent/step.h"
#include "recurrent/weight_gradients.h"

namespace padless::recurrent {

template <class Cell>
class BackwardLoop {
  static constexpr CellTraits kCell = Cell::kTraits;
  static constexpr int kSlots = kCell.slots();

 public:
  BackwardLoop(Worker& worker, const Layer& layer, const Upstream& upstream,
               const Gradients& gradients)
      : worker_(worker),
        layer_(layer),
        upstream_(upstream),
        gradients_(gradients),
        units_(layer.hidden, worker.member, worker.plan.members),
        slot_(round_up(layer.hidden, kWidth)),
        input_product_(worker, layer, layer.weights.input, layer.inputs),
        hidden_product_(worker, layer, layer.weights.hidden, layer.hidden),
        weight_gradients_(worker, layer, gradients.weights) {
    const ThreadPlan& plan = worker.plan;
    const int64_t widest = Share::widest(layer.hidden, plan.members);
    x_ = worker.team_memory.take(plan.chunk_tokens, layer.inputs);
    slots_ = worker.team_memory.take(plan.chunk_tokens, kSlots * slot_);
    masked_h_ = worker.team_memory.take(plan.chunk_tokens, layer.hidden);
    reset_h_ =
        kCell.reset_before ? worker.team_memory.take(plan.chunk_tokens, layer.hidden) : masked_h_;
    x_grad_ = worker.local.take(plan.chunk_tokens, Share::widest(layer.inputs, plan.members));
    h_grad_ = worker.local.take(plan.block_sequences, widest);
    state_grad_ = worker.local.take(plan.block_sequences, widest);
  }

  void run() {
    if (gradients_.x.data) input_product_.pack(worker_.team, worker_.plan.teams());
    hidden_product_.pack(worker_.team, worker_.plan.teams());
    weight_gradients_.start();
    worker_.sync_all();
    segments::for_blocks(worker_.sequences(layer_.batch),
                         [&](Sequences block) { run_block(block); });
    weight_gradients_.finish();
  }

 private:
  void run_block(Sequences block) {
    for (size_t j = 0; j < block.size(); ++j) {
      const int64_t b = block[j].index;
      copy_padded(h_grad_[j], at(upstream_.h_grad, b, units_.begin), units_.size());
      copy_padded(state_grad_[j], at(upstream_.state_grad, b, units_.begin), units_.size());
    }
    Chunk chunk;
    segments::ChunkIterator chunks(layer_.batch, block, layer_.resets, layer_.reverse, true);
    while (chunks.next(chunk)) {
      if (weight_gradients_.wanted()) {
        const int size = chunk.size(), member = worker_.member, members = worker_.plan.members;
        gather_inputs(layer_, chunk, size * member / members, size * (member + 1) / members, x_);
      }
      for (int s = 0; s < chunk.steps; ++s) {
        step(block.first(chunk.first[s + 1] - chunk.first[s]), chunk, chunk.first[s]);
      }
      if (gradients_.x.data) write_x_grad(chunk);
      if (gradients_.gates.data) write_gate_grads(chunk);
      weight_gradients_.add<kSlots>(chunk.size(), slots_, x_, masked_h_, reset_h_);
      worker_.sync_team();
    }
    for (size_t j = 0; j < block.size(); ++j) {
      float* h0 = gradients_.h0[block[j].index] + units_.begin;
      for (int64_t u = 0; u < units_.size(); ++u) {
        h0[u] = kCell.has_c ? h_grad_[j][u] : h_grad_[j][u] + state_grad_[j][u];
      }
      if (kCell.has_c) {
        std::copy_n(state_grad_[j], units_.size(), gradients_.c0[block[j].index] + units_.begin);
      }
    }
  }

  // One step of the sequences `running`, whose tokens are the chunk's from `first` on.
  void step(Sequences running, const Chunk& chunk, int first) {
    const int64_t count = running.size();
    const Matrix<float> slots = slots_.from(first, 0);
    odd_ = !odd_;
    for (int j = 0; j < count; ++j) {
      const Token& ahead = chunk.tokens[std::min(first + j + 2, chunk.size() - 1)];
      apply_cell(running[j].index, j, first + j, chunk.tokens[first + j], ahead);
    }
    worker_.sync_team();
    Matrix<float> start;
    if constexpr (kCell.separate_gates() > 0) {
      hidden_product_(count, slots.from(0, kCell.gates * slot_), kCell.summed_gates,
                      kCell.separate_gates(), h_grad_, {}, odd_);
      start = h_grad_;
    }
    if constexpr (kCell.reset_before) {
      for (int j = 0; j < count; ++j) {
        apply_reset(slots[j] + units_.begin, masked_h_[first + j] + units_.begin, h_grad_[j]);
      }
      worker_.sync_team();
    }
    hidden_product_(count, slots, 0, kCell.summed_gates, h_grad_, start, odd_);
    for (int j = 0; j < count; ++j) {
      if (chunk.tokens[first + j].reset) {
        std::fill_n(h_grad_[j], units_.padded(), 0.f);
        std::fill_n(state_grad_[j], units_.padded(), 0.f);
      } else if (const float* mask = at(layer_.masks, running[j].index, units_.begin)) {
        float* grad = h_grad_[j];
        for (int64_t u = 0; u < units_.size(); ++u) grad[u] *= mask[u];
      }
    }
  }

  // For sequence `b` of the batch, which is j of the block, at token i of the chunk.
  PADLESS_INLINE void apply_cell(int64_t b, int j, int i, const Token& token, const Token& ahead) {
    const Layer layer = layer_;  // a copy, so that the stores below cannot alias it
    const int64_t begin = units_.begin, hidden = layer.hidden, slot = slot_;
    const float* gates = upstream_.gates[token.row] + begin;
    const float* state = upstream_.states[token.row] + begin;
    const float* output_grad = at(upstream_.output_grad, token.row, begin);
    const float* states_grad = at(upstream_.states_grad, token.row, begin);
    const float* mask = at(layer.masks, b, begin);

    // The state before this step. The h before it is h0, or follows from that state.
    const bool follows = !token.reset && token.previous >= 0;
    const float *state_before = nullptr, *h0 = nullptr, *gates_before = nullptr;
    if (follows) {
      state_before = upstream_.states[token.previous] + begin;
      gates_before = upstream_.gates[token.previous] + begin;
    } else if (!token.reset) {
      state_before = at(layer.state0, b, begin);
      h0 = at(layer.h0, b, begin);
    }

    // Tokens are scattered in memory, so prefetch what token `ahead` will read. Its own state and
    // output gate are in cache already, from the step after it.
    const int64_t before_ahead = ahead.previous < 0 ? ahead.row : ahead.previous;
    const float* next_gates = upstream_.gates[ahead.row] + begin;
    const float* next_gates_before = upstream_.gates[before_ahead] + begin;
    const float* next_state = upstream_.states[before_ahead] + begin;
    const float* next_grad = output_grad ? upstream_.output_grad[ahead.row] + begin : next_state;

    float *h_grad = h_grad_[j], *state_grad = state_grad_[j], *out = slots_[i] + begin;
    float *masked_h = masked_h_[i] + begin, *reset_h = reset_h_[i] + begin;
    const Matrix<float> peephole_grad = weight_gradients_.peephole_terms();
    for_vectors<float>(0, units_.size(), [&](int64_t u, auto lanes) __attribute__((always_inline)) {
      for (int s = 0; s < kCell.saved_gates; ++s) {
        __builtin_prefetch((s == kCell.output_gate ? next_gates_before : next_gates) + s * hidden +
                           u);
      }
      __builtin_prefetch(next_state + u);
      __builtin_prefetch(next_grad + u);
      auto read = [&](const float* row) { return row ? load(row + u, lanes) : Floats{}; };

      Floats slots[kSlots] = {};
      for (int s = 0; s < kCell.saved_gates; ++s) slots[s] = load(gates + s * hidden + u, lanes);
      const Floats now = load(state + u, lanes), before = read(state_before);
      Floats h = before;
      if constexpr (kCell.has_c) {
        h = follows
                ? Cell::output(before, load(gates_before + kCell.output_gate * hidden + u, lanes))
                : read(h0);
      }
      if (mask) h *= load(mask + u, lanes);
      store(masked_h + u, h);
      if (kCell.reset_before) store(reset_h + u, slots[0] * h);

      Floats carried = load(state_grad + u) + read(states_grad);
      const Options<kCell.peepholes> options(layer, begin + u, lanes);
      Cell::backward(slots, now, before, load(h_grad + u) + read(output_grad), carried, options);
      store(state_grad + u, carried);
      for (int s = 0; s < kSlots; ++s) store(out + s * slot + u, slots[s]);
      if constexpr (kCell.peepholes > 0) {
        if (!options.has_peephole) return;
        const auto terms = Cell::peephole_terms(slots, now, before);
        for (int p = 0; p < kCell.peepholes; ++p) {
          store(peephole_grad[p] + u, load(peephole_grad[p] + u) + terms[p]);
        }
      }
    });
  }

  // `grad` comes in as the gradient of r * masked_h, and leaves as its part of that of masked_h.
  void apply_reset(float* slot, const float* masked_h, float* grad) const {
    for (int64_t u = 0; u < units_.padded(); u += kWidth) {
      Floats r = load(slot + u), product_grad = load(grad + u);
      store(slot + u, Cell::reset_backward(r, load(masked_h + u), product_grad));
      store(grad + u, product_grad * r);
    }
  }

  void write_x_grad(const Chunk& chunk) {
    const Share& columns = input_product_.columns();
    input_product_(chunk.size(), slots_, 0, kCell.gates, x_grad_, {}, false);
    for (int i = 0; i < chunk.size(); ++i) {
      float* to = gradients_.x[chunk.tokens[i].row] + columns.begin;
      const float* from = x_grad_[i];
      for_vectors<float>(0, columns.size(), [=, add = layer_.reverse](int64_t k, auto lanes) {
        store(to + k, add ? load(from + k) + load(to + k, lanes) : load(from + k), lanes);
      });
    }
  }

  void write_gate_grads(const Chunk& chunk) const {
    for (int i = 0; i < chunk.size(); ++i) {
      for (int gate = 0; gate < kCell.gates; ++gate) {
        std::copy_n(slots_[i] + gate * slot_ + units_.begin, units_.size(),
                    gradients_.gates[chunk.tokens[i].row] + gate * layer_.hidden + units_.begin);
      }
    }
  }

  const Worker& worker_;
  const Layer& layer_;
  const Upstream& upstream_;
  const Gradients& gradients_;
  const Share units_;
  const int64_t slot_;  // the width of one: all the units, in whole vectors
  const BackwardProduct input_product_, hidden_product_;
  WeightGradients weight_gradients_;
  // A row for each token of the chunk, shared by the team: the slots' gradients, and the left
  // operands of forward's products. Unless the cell resets before one, reset_h_ is masked_h_.
  Matrix<float> slots_, x_, masked_h_, reset_h_;
  Matrix<float> x_grad_;
  Matrix<float> h_grad_, state_grad_;  // a row for each sequence of the block; this member's units
  bool odd_ = false;
};

}  // namespace padless::recurrent
