// The forward time loop, for every cell and layout.
//
// A chunk of steps starts with one product for all its inputs. Each step then adds the recurrent
// product and applies the cell, while the slots are still in cache.
#include "recurrent/cells.h"
#include "recurrent/plan.h"

namespace padless::recurrent {
namespace {

// Multiplies by the transpose of one member's rows of some gates' weights. Gate g's units land in
// the columns from g * units.padded() on.
class Product {
 public:
  Product(Seat& seat, const Layer& layer, const float* weight, int64_t depth, int gates)
      : weight_{weight, depth},
        hidden_(layer.hidden),
        units_(layer.hidden, seat.member, seat.plan.members),
        gates_(gates) {
    int64_t widest = gates * Share::widest(hidden_, seat.plan.members);
    if (seat.plan.pack) packed_ = seat.of_member.take(packed_size(depth, widest));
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

template <class Cell>
class Forward {
 public:
  Forward(Seat& seat, const Layer& layer, const Outputs& outputs)
      : seat_(seat),
        layer_(layer),
        outputs_(outputs),
        units_(layer.hidden, seat.member, seat.plan.members),
        width_(units_.padded()),
        input_product_(seat, layer, layer.weights.input, layer.inputs, Cell::kGates),
        joined_product_(seat, layer, layer.weights.hidden, layer.hidden, Cell::kJoined),
        second_product_(seat, layer,
                        layer.weights.hidden + Cell::kJoined * layer.hidden * layer.hidden,
                        layer.hidden, Cell::kGates - Cell::kJoined) {
    const Plan& plan = seat.plan;
    const int64_t widest = Share::widest(layer.hidden, plan.members);
    bias_ = seat.own.take(4 * widest);
    x_ = seat.own.take(plan.chunk_tokens, layer.inputs);
    slots_ = seat.own.take(plan.chunk_tokens, 4 * widest);
    h_ = seat.own.take(plan.block_sequences, widest);
    state_ = seat.own.take(plan.block_sequences, widest);
    for (auto& seen : seen_) seen = seat.of_team.take(plan.block_sequences, layer.hidden);
    if (Cell::kResetBefore) reset_seen_ = seat.of_team.take(plan.block_sequences, layer.hidden);
  }

  void run() {
    for (const Product* product : {&input_product_, &joined_product_, &second_product_}) {
      product->pack(seat_.team, seat_.plan.teams());
    }
    sum_biases();
    if (seat_.plan.pack) seat_.meet_all();
    seat_.for_blocks(layer_.batch, [&](std::span<const Sequence> block) { run_block(block); });
  }

 private:
  void sum_biases() {
    const auto& weights = layer_.weights;
    std::fill_n(bias_, 4 * width_, 0.f);
    for (int gate = 0; weights.input_bias && gate < Cell::kGates; ++gate) {
      float* input_slot = bias_ + gate * width_;
      float* hidden_slot = gate < Cell::kJoined ? input_slot : bias_ + 3 * width_;
      const int64_t first = gate * layer_.hidden + units_.begin;
      for (int64_t u = 0; u < units_.size(); ++u) input_slot[u] = weights.input_bias[first + u];
      for (int64_t u = 0; u < units_.size(); ++u) hidden_slot[u] += weights.hidden_bias[first + u];
    }
    for (int64_t u = 0; u < width_; ++u) bias_[width_ + u] += layer_.forget_bias;
  }

  void run_block(std::span<const Sequence> block) {
    for (size_t j = 0; j < block.size(); ++j) {
      fill_row(h_[j], at(layer_.h0, block[j].index, units_.begin), units_.size());
      fill_row(state_[j], at(layer_.state0, block[j].index, units_.begin), units_.size());
    }
    Chunk chunk;
    for (Walk walk(layer_.batch, block, layer_.resets, layer_.reverse, false); walk.next(chunk);) {
      gather_inputs(layer_, chunk, 0, chunk.size(), x_);
      input_product_(chunk.size(), x_, slots_, {bias_, 0}, false);
      for (int s = 0; s < chunk.steps; ++s) {
        const int first = chunk.first[s], count = chunk.first[s + 1] - first;
        step(block.first(count), chunk.tokens + first, slots_.from(first, 0));
      }
    }
    for (size_t j = 0; j < block.size(); ++j) {
      std::copy_n(h_[j], units_.size(), at(outputs_.h, block[j].index, units_.begin));
      if (float* state = at(outputs_.state, block[j].index, units_.begin)) {
        std::copy_n(state_[j], units_.size(), state);
      }
    }
  }

  void step(std::span<const Sequence> running, const Token* tokens, Matrix<float> slots) {
    const int64_t count = running.size();
    odd_ = !odd_;
    const Matrix<float> seen = seen_[odd_];
    for (int64_t j = 0; j < count; ++j) {
      if (tokens[j].reset) {
        std::fill_n(h_[j], width_, 0.f);
        std::fill_n(state_[j], width_, 0.f);
      }
      publish(h_[j], at(layer_.masks, running[j].index, units_.begin), seen[j] + units_.begin);
    }
    seat_.meet_team();
    joined_product_(count, seen, slots, slots, odd_);
    if constexpr (Cell::kResetBefore) {
      for (int64_t j = 0; j < count; ++j) {
        apply_reset(slots[j], seen[j] + units_.begin, reset_seen_[j] + units_.begin);
      }
      seat_.meet_team();
    }
    second_product_(count, Cell::kResetBefore ? reset_seen_ : seen, slots.from(0, 3 * width_),
                    {bias_ + 3 * width_, 0}, odd_);
    for (int64_t j = 0; j < count; ++j) apply_cell(slots[j], h_[j], state_[j], tokens[j].row);
  }

  void publish(const float* h, const float* mask, float* seen) const {
    for_vectors<float>(0, units_.size(), [=](int64_t u, auto lanes) {
      store(seen + u, mask ? load(h + u) * load(mask + u, lanes) : load(h + u));
    });
  }

  void apply_reset(float* slot, const float* seen, float* reset_seen) const {
    for (int64_t u = 0; u < width_; u += kWidth) {
      Floats r = Cell::reset(load(slot + u));
      store(slot + u, r);
      store(reset_seen + u, r * load(seen + u));
    }
  }

  PADLESS_INLINE void apply_cell(const float* in, float* h, float* state, int64_t row) const {
    const Layer layer = layer_;  // a copy, which the stores below cannot be thought to change
    const int64_t width = width_, begin = units_.begin;
    float* output = outputs_.output[row] + begin;
    float* states = at(outputs_.states, row, begin);
    float* gates = at(outputs_.gates, row, begin);
    for_vectors<float>(0, units_.size(), [&](int64_t u, auto lanes) __attribute__((always_inline)) {
      Slots slots;
      for (int s = 0; s < 4; ++s) slots[s] = load(in + s * width + u);
      Floats new_state = load(state + u);
      Cell::forward(slots, new_state, Options(layer, begin + u, lanes));
      Floats new_h = Cell::output(new_state, slots[3]);
      store(state + u, new_state);
      store(h + u, new_h);
      store(output + u, new_h, lanes);
      if (states) store(states + u, new_state, lanes);
      if (gates) {
        for (int s = 0; s < Cell::kSaved; ++s) store(gates + s * layer.hidden + u, slots[s], lanes);
      }
    });
  }

  const Seat& seat_;
  const Layer& layer_;
  const Outputs& outputs_;
  const Share units_;
  const int64_t width_;  // of one slot
  const Product input_product_, joined_product_, second_product_;
  float* bias_;              // [4 slots]
  Matrix<float> x_, slots_;  // a row for each token of the chunk
  Matrix<float> h_, state_;  // a row for each sequence of the block; this member's units
  // h as the recurrent product sees it, with every member's units. There are two, so that one
  // member can write the next step's while another still reads this step's.
  Matrix<float> seen_[2];
  Matrix<float> reset_seen_;  // r * seen
  bool odd_ = false;
};

}  // namespace

void forward(const Layer& layer, const Outputs& outputs, int threads) {
  with_cell(layer.kind,
            [&]<class Cell>(Cell) { run_workers<Forward<Cell>>(layer, threads, 1, outputs); });
}

}  // namespace padless::recurrent
