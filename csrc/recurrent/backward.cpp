// The backward time loop, for every cell and layout.
//
// Each step turns its saved gates into the slots' gradients and carries those through the recurrent
// weights. A chunk of steps ends with the products for x and for the weights, so the slots'
// gradients never leave the cache.
#include "recurrent/cells.h"
#include "recurrent/plan.h"
#include "recurrent/weight_gradients.h"

namespace padless::recurrent {
namespace {

// Multiplies slots by one member's columns of a weight [G * H, total].
class Product {
 public:
  Product(Seat& seat, const Layer& layer, const float* weight, int64_t total)
      : weight_{weight, total},
        hidden_(layer.hidden),
        slot_(round_up(hidden_, kWidth)),
        depth_(layer.gates() * slot_),
        columns_(total, seat.member, seat.plan.members) {
    if (seat.plan.pack || hidden_ % kWidth || total % kWidth) {
      packed_ = seat.of_member.take(packed_size(depth_, Share::widest(total, seat.plan.members)));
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

template <class Cell>
class Backward {
  static constexpr bool kIsLstm = std::is_same_v<Cell, Lstm>;

 public:
  Backward(Seat& seat, const Layer& layer, const Upstream& upstream, const Gradients& gradients)
      : seat_(seat),
        layer_(layer),
        upstream_(upstream),
        gradients_(gradients),
        units_(layer.hidden, seat.member, seat.plan.members),
        slot_(round_up(layer.hidden, kWidth)),
        input_product_(seat, layer, layer.weights.input, layer.inputs),
        hidden_product_(seat, layer, layer.weights.hidden, layer.hidden),
        weight_gradients_(seat, layer, gradients.weights, Cell::kJoined) {
    const Plan& plan = seat.plan;
    const int64_t widest = Share::widest(layer.hidden, plan.members);
    x_ = seat.of_team.take(plan.chunk_tokens, layer.inputs);
    slots_ = seat.of_team.take(plan.chunk_tokens, 4 * slot_);
    seen_ = seat.of_team.take(plan.chunk_tokens, layer.hidden);
    second_seen_ = Cell::kResetBefore ? seat.of_team.take(plan.chunk_tokens, layer.hidden) : seen_;
    x_grad_ = seat.own.take(plan.chunk_tokens, Share::widest(layer.inputs, plan.members));
    h_grad_ = seat.own.take(plan.block_sequences, widest);
    state_grad_ = seat.own.take(plan.block_sequences, widest);
  }

  void run() {
    if (gradients_.x.data) input_product_.pack(seat_.team, seat_.plan.teams());
    hidden_product_.pack(seat_.team, seat_.plan.teams());
    weight_gradients_.start();
    seat_.meet_all();
    seat_.for_blocks(layer_.batch, [&](std::span<const Sequence> block) { run_block(block); });
    weight_gradients_.finish();
  }

 private:
  void run_block(std::span<const Sequence> block) {
    for (size_t j = 0; j < block.size(); ++j) {
      const int64_t b = block[j].index;
      fill_row(h_grad_[j], at(upstream_.h_grad, b, units_.begin), units_.size());
      fill_row(state_grad_[j], at(upstream_.state_grad, b, units_.begin), units_.size());
    }
    Chunk chunk;
    for (Walk walk(layer_.batch, block, layer_.resets, layer_.reverse, true); walk.next(chunk);) {
      if (weight_gradients_.wanted()) {
        const int size = chunk.size(), member = seat_.member, members = seat_.plan.members;
        gather_inputs(layer_, chunk, size * member / members, size * (member + 1) / members, x_);
      }
      for (int s = 0; s < chunk.steps; ++s) {
        step(block.first(chunk.first[s + 1] - chunk.first[s]), chunk, chunk.first[s]);
      }
      if (gradients_.x.data) write_x_grad(chunk);
      if (gradients_.gates.data) write_gate_grads(chunk);
      weight_gradients_.add(chunk.size(), slots_, x_, seen_, second_seen_);
      seat_.meet_team();
    }
    for (size_t j = 0; j < block.size(); ++j) {
      float* h0 = gradients_.h0[block[j].index] + units_.begin;
      for (int64_t u = 0; u < units_.size(); ++u) {
        h0[u] = kIsLstm ? h_grad_[j][u] : h_grad_[j][u] + state_grad_[j][u];
      }
      if (kIsLstm) {
        std::copy_n(state_grad_[j], units_.size(), gradients_.c0[block[j].index] + units_.begin);
      }
    }
  }

  // One step of the sequences `running`, whose tokens are the chunk's from `first` on.
  void step(std::span<const Sequence> running, const Chunk& chunk, int first) {
    const int64_t count = running.size();
    const Matrix<float> slots = slots_.from(first, 0);
    odd_ = !odd_;
    for (int j = 0; j < count; ++j) {
      const Token& ahead = chunk.tokens[std::min(first + j + 2, chunk.size() - 1)];
      apply_cell(running[j].index, j, first + j, chunk.tokens[first + j], ahead);
    }
    seat_.meet_team();
    if (!kIsLstm) hidden_product_(count, slots.from(0, 3 * slot_), 2, 1, h_grad_, {}, odd_);
    if constexpr (Cell::kResetBefore) {
      for (int j = 0; j < count; ++j) {
        apply_reset(slots[j] + units_.begin, seen_[first + j] + units_.begin, h_grad_[j]);
      }
      seat_.meet_team();
    }
    hidden_product_(count, slots, 0, Cell::kJoined, h_grad_, kIsLstm ? Matrix<float>{} : h_grad_,
                    odd_);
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
    const Layer layer = layer_;  // a copy, which the stores below cannot be thought to change
    const int64_t begin = units_.begin, hidden = layer.hidden, slot = slot_;
    const float* gates = upstream_.gates[token.row] + begin;
    const float* state = upstream_.states[token.row] + begin;
    const float* output_grad = at(upstream_.output_grad, token.row, begin);
    const float* states_grad = at(upstream_.states_grad, token.row, begin);
    const float* mask = at(layer.masks, b, begin);

    // The state before this step, and what gives the h before it: h0, or the last saved gate.
    const float *state_before = nullptr, *h0 = nullptr, *gate_before = nullptr;
    if (!token.reset && token.previous >= 0) {
      state_before = upstream_.states[token.previous] + begin;
      gate_before = upstream_.gates[token.previous] + (Cell::kSaved - 1) * hidden + begin;
    } else if (!token.reset) {
      state_before = at(layer.state0, b, begin);
      h0 = at(layer.h0, b, begin);
    }

    // Tokens are scattered in memory, where the hardware cannot guess the next.
    const int64_t before_ahead = ahead.previous < 0 ? ahead.row : ahead.previous;
    const float* next_gates = upstream_.gates[ahead.row] + begin;
    const float* next_last_gate =
        upstream_.gates[kIsLstm ? before_ahead : ahead.row] + (Cell::kSaved - 1) * hidden + begin;
    const float* next_state = upstream_.states[before_ahead] + begin;
    const float* next_grad = output_grad ? upstream_.output_grad[ahead.row] + begin : next_state;

    float *h_grad = h_grad_[j], *state_grad = state_grad_[j], *out = slots_[i] + begin;
    float *seen = seen_[i] + begin, *second_seen = second_seen_[i] + begin;
    const Matrix<float> peephole_grad = weight_gradients_.peephole_terms();
    for_vectors<float>(0, units_.size(), [&](int64_t u, auto lanes) __attribute__((always_inline)) {
      for (int s = 0; s < Cell::kSaved - 1; ++s) __builtin_prefetch(next_gates + s * hidden + u);
      for (const float* next : {next_last_gate, next_state, next_grad})
        __builtin_prefetch(next + u);
      auto read = [&](const float* row) { return row ? load(row + u, lanes) : Floats{}; };

      Slots slots = {};
      for (int s = 0; s < Cell::kSaved; ++s) slots[s] = load(gates + s * hidden + u, lanes);
      const Floats now = load(state + u, lanes), before = read(state_before);
      Floats h = gate_before ? Cell::output(before, load(gate_before + u, lanes)) : read(h0);
      if (mask) h *= load(mask + u, lanes);
      store(seen + u, h);
      if (Cell::kResetBefore) store(second_seen + u, slots[0] * h);

      Floats carried = load(state_grad + u) + read(states_grad);
      const Options options(layer, begin + u, lanes);
      Cell::backward(slots, now, before, load(h_grad + u) + read(output_grad), carried, options);
      store(state_grad + u, carried);
      for (int s = 0; s < 4; ++s) store(out + s * slot + u, slots[s]);
      if (kIsLstm && options.has_peephole) {
        const Floats terms[] = {slots[0] * before, slots[1] * before, slots[3] * now};
        for (int p = 0; p < 3; ++p)
          store(peephole_grad[p] + u, load(peephole_grad[p] + u) + terms[p]);
      }
    });
  }

  // `grad` comes in as the gradient of r * seen, and leaves as that product's part of seen's.
  void apply_reset(float* slot, const float* seen, float* grad) const {
    for (int64_t u = 0; u < units_.padded(); u += kWidth) {
      Floats r = load(slot + u), product_grad = load(grad + u);
      store(slot + u, Cell::reset_backward(r, load(seen + u), product_grad));
      store(grad + u, product_grad * r);
    }
  }

  void write_x_grad(const Chunk& chunk) {
    const Share& columns = input_product_.columns();
    input_product_(chunk.size(), slots_, 0, Cell::kGates, x_grad_, {}, false);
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
      for (int gate = 0; gate < Cell::kGates; ++gate) {
        std::copy_n(slots_[i] + gate * slot_ + units_.begin, units_.size(),
                    gradients_.gates[chunk.tokens[i].row] + gate * layer_.hidden + units_.begin);
      }
    }
  }

  const Seat& seat_;
  const Layer& layer_;
  const Upstream& upstream_;
  const Gradients& gradients_;
  const Share units_;
  const int64_t slot_;  // the width of one: all the units, in whole vectors
  const Product input_product_, hidden_product_;
  WeightGradients weight_gradients_;
  // A row for each token of the chunk, shared by the team: the slots' gradients, and the left
  // operands that forward's three products had.
  Matrix<float> slots_, x_, seen_, second_seen_;
  Matrix<float> x_grad_;
  Matrix<float> h_grad_, state_grad_;  // a row for each sequence of the block; this member's units
  bool odd_ = false;
};

}  // namespace

void backward(const Layer& layer, const Upstream& upstream, const Gradients& gradients,
              int threads) {
  with_cell(layer.kind, [&]<class Cell>(Cell) {
    run_workers<Backward<Cell>>(layer, threads, 2, upstream, gradients);
  });
}

}  // namespace padless::recurrent
