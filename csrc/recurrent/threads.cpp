#include "recurrent/threads.h"

namespace padless::recurrent {
namespace {

// Rough costs in cycles. They only have to rank the choices.
constexpr double kThreadStart = 8000;
constexpr double kBarrier = 600;
// What sharing units adds to those in a frozen layer, where no packing repays it: for a step, for
// each of its members, and for a line.
constexpr double kFrozenBarrier = 2000, kFrozenMember = 300, kFrozenLine = 36;
constexpr double kSharedLine = 12;      // reading a cache line that another core has just written
constexpr double kGateArithmetic = 40;  // for one vector of units
constexpr double kL2Bytes = 600e3;      // of weights that stay in the L2 cache from step to step
constexpr double kL2BytesPerCycle = 100, kL3BytesPerCycle = 32;

// Below this many tokens, packing the weights costs more than it saves.
constexpr int64_t kTokensToPack = 12;

using segments::Costs;

Costs costs(const Layer& layer, int members, int passes) {
  double vectors = Share::widest(layer.hidden, members) / kWidth;
  double recurrent = layer.cell.gates * layer.h_size() + layer.proj_size;  // weights for each unit
  double products = vectors * (layer.cell.gates * layer.inputs + recurrent) / 2 * passes;
  double bytes = vectors * kVectorBytes * recurrent;
  if (layer.is_int8()) products /= int8::use_dot_product ? 4 : 2, bytes /= 4;
  Costs costs{products + vectors * kGateArithmetic,
              bytes / (bytes < kL2Bytes ? kL2BytesPerCycle : kL3BytesPerCycle)};
  if (members > 1) {
    costs.token += kSharedLine * passes * passes * (layer.inputs + layer.hidden) / 16;
    costs.step += kBarrier;
  }
  if (members > 1 && layer.packed) {
    costs.token += kFrozenLine * (layer.inputs + layer.hidden) / 16;
    costs.step += kFrozenBarrier + kFrozenMember * members;
  }
  return costs;
}

}  // namespace

ThreadPlan::ThreadPlan(const Layer& layer, int threads, int passes)
    : bounds{0, layer.batch.size()},
      pack(!layer.packed && layer.batch.tokens() >= kTokensToPack),
      chunk_tokens(std::min<int64_t>(segments::kChunkTokens, layer.batch.tokens())),
      block_sequences(std::min<int64_t>(segments::kBlockSequences, layer.batch.size())) {
  const int64_t tokens = layer.batch.tokens();
  if (tokens == 0) return;
  // Whatever the tokens, each thread passes over its share of the weights a few more times: to
  // pack them, and to sum their gradients. That is worth about this many steps.
  const int64_t setup = (pack ? 6 : 1) * passes;
  const Costs alone = costs(layer, 1, passes);
  double best = tokens * alone.token + (layer.batch.sequences()[0].length + setup) * alone.step;
  threads = std::min<double>(threads, best / kThreadStart);

  std::vector<int64_t> candidate;
  for (int m = 1; threads > 1 && m <= std::min<int64_t>(threads, ceil_div(layer.hidden, kWidth));
       ++m) {
    const Costs shared = costs(layer, m, passes);
    double time = kThreadStart + setup * shared.step +
                  segments::partition(layer.batch, shared, threads / m, candidate);
    if (time < best) {
      best = time;
      members = m;
      bounds = candidate;
    }
  }
}

}  // namespace padless::recurrent
