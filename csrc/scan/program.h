// A step as ops/scan/_schedule.py lays it out: instructions over buffers that have a row per token.
//
// Every buffer has a spare vector after each row, so instructions read and write whole vectors.
// What they compute in lanes past their width is never used.
#pragma once

#include <span>

#include "core/gemm.h"
#include "segments/chunks.h"

namespace padless::scan {

// When an instruction runs: once on each thread, on a chunk before its steps, on each step, or on
// the chunk after them.
enum Phase { kOnce, kBefore, kEachStep, kAfter, kPhases };

// The rows that a buffer has: one for all tokens, a few that stay in the L1 cache, one for each
// sequence of a block, or one for each token of a chunk.
enum Space { kShared, kTile, kBlock, kChunk, kSpaces };

struct Buffer {
  int64_t space, width;
};

struct Operand {
  int64_t buffer, column;  // the buffer is -1 where there is no operand
};

struct Instruction {
  int64_t phase, operation, width;
  Operand operands[4];  // the result, then the arguments
  int64_t p, q, r, s;   // as `Form` says
};

// What an operation's `width` and p, q, r and s mean.
enum class Form {
  kElementwise,
  kFill,        // number p
  kParameter,   // parameter p
  kLoad,        // input p, from column q
  kStore,       // output p, from column q
  kUniform,     // the step's draw p
  kGather,      // out[j] = a[indices[p + j]], where a has width q
  kScatter,     // out[indices[p + j]] += a[j], where a has width q
  kExpand,      // [outer, q] to [outer, p, q]
  kReduce,      // [outer, p, q] to [outer, q]
  kNormalize,   // over groups of p, with number q as epsilon, less their mean if r
  kAccumulate,  // sum p += a, over all tokens
  kProduct,     // b + a w, where w is [q, width], or [width, q] if r, at element s of parameter p
  kOuter,       // [width, q] at element s of sum p += a^T b, over all tokens
};

// The rows that one call of a kernel covers.
struct Rows {
  int64_t count;
  int64_t first[kSpaces];  // in a buffer of each space
  const segments::Token* tokens;
  int64_t known;  // how many of `tokens` may be read, for prefetching
};

struct BoundInstruction;
using Kernel = void (*)(const BoundInstruction&, const Rows&);

// An instruction with one thread's addresses.
struct BoundInstruction {
  Kernel kernel;
  bool tiled;
  int64_t width, p, q, r;
  Matrix<float> operands[4];
  int spaces[4];
  Matrix<float> memory;  // the tensor, the packed weight or the sum that p names
  const int64_t* indices;
  float number;
  uint64_t seed;

  PADLESS_INLINE Matrix<float> operand(int k, const Rows& rows) const {
    return operands[k].from(rows.first[spaces[k]], 0);
  }
};

struct Operation {
  const char* name;
  Form form;
  int arguments;
  Kernel kernel;
};

std::span<const Operation> operations();

// Products take all the rows of a step or a chunk at once. Everything else goes tile by tile.
constexpr bool is_tiled(Form form) { return form != Form::kProduct && form != Form::kOuter; }

}  // namespace padless::scan
