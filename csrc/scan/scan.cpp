// Runs a program over every sequence of a batch. A backward pass is another program, which runs in
// the other direction and carries the state's gradient.
//
//   inputs, outputs   [*rows, ...]  a row for each token; the outputs' padding is zeroed
//   initial, final    [B, ...]      state k lives in buffer k; a missing initial one is zeros
//   parameters        any shape     the same for all tokens
//   sums              any shape     totals over all tokens, such as the parameters' gradients
//
// Each thread takes its own sequences through time, and has its own buffers and partial sums. A
// program may come from a file, so every instruction is checked against what it will touch.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "core/activations.h"
#include "core/arena.h"
#include "core/parallel.h"
#include "scan/program.h"

namespace padless::scan {
namespace {

using segments::Batch;
using Arrays = std::vector<Array>;

constexpr int64_t kTileFloats = 6144;  // three quarters of the smallest L1 cache
constexpr int64_t kLargest = 1 << 30;  // of any number in a program, so that no product overflows
constexpr double kCyclesPerThread = 1e5;  // what makes another thread worth waking

struct Program {
  Array instructions, buffers, indices;
  PADLESS_FIELDS(instructions, buffers, indices)
};

struct Operands {
  std::string_view layout;
  int64_t batch;
  Array index;
  bool reverse;
  Arrays inputs, initial, parameters, outputs, final, sums;
  std::vector<float> numbers;
  int64_t seed;
  PADLESS_FIELDS(layout, batch, index, reverse, inputs, initial, parameters, outputs, final, sums,
                 numbers, seed)
};

void require(bool condition) {
  if (!condition) throw std::invalid_argument("the program does not fit its tensors.");
}

template <class Record>
std::vector<Record> read_records(const Array& array, const char* name) {
  constexpr int64_t kFields = sizeof(Record) / sizeof(int64_t);
  std::vector<Record> records(array.numel() / kFields);
  const int64_t* data = array.data<int64_t>(name, {std::ssize(records), kFields});
  require(std::all_of(data, data + array.numel(), [](auto n) { return n >= -1 && n < kLargest; }));
  std::copy_n(data, array.numel(), reinterpret_cast<int64_t*>(records.data()));
  return records;
}

// One of `arrays` as a matrix of this many rows.
Matrix<float> matrix(const Arrays& arrays, int64_t at, int64_t rows, const char* name) {
  require(at >= 0 && at < std::ssize(arrays));
  const int64_t width = rows ? arrays[at].numel() / rows : 0;
  return {arrays[at].data<float>(name, {rows, width}), width};
}

class Scan {
 public:
  Scan(const Program& program, const Operands& call)
      : call_(call),
        batch_(call.layout, call.batch, call.inputs.at(0), call.index),
        instructions_(read_records<Instruction>(program.instructions, "instructions")),
        buffers_(read_records<Buffer>(program.buffers, "buffers")),
        indices_(read_records<int64_t>(program.indices, "indices")) {
    int64_t tile_width = 1;
    for (const Buffer& buffer : buffers_) {
      require(buffer.space >= 0 && buffer.space < kSpaces && buffer.width > 0);
      if (buffer.space == kTile) tile_width += round_up(buffer.width, kCacheLine / sizeof(float));
    }
    heights_ = {1, std::clamp<int64_t>(kTileFloats / tile_width, 2, 32),
                std::min<int64_t>(batch_.size(), segments::kBlockSequences),
                std::min<int64_t>(batch_.tokens(), segments::kChunkTokens)};
    require(call.final.size() == call.initial.size() && call.final.size() <= buffers_.size());
    for (int64_t k = 0; batch_.size() && k < std::ssize(call.final); ++k) {
      final_.push_back(matrix(call.final, k, batch_.size(), "final"));
      require(buffers_[k].space == kBlock && buffers_[k].width == final_[k].stride);
      initial_.push_back(
          {call.initial[k].optional<float>("init", {call.final[k].numel()}), final_[k].stride});
    }
  }

  void run(int threads) {
    for (int64_t k = 0; k < std::ssize(call_.sums); ++k) {
      const Matrix<float> sum = matrix(call_.sums, k, 1, "sums");
      std::fill_n(sum.data, sum.stride, 0.f);
    }
    for (int64_t k = 0; k < std::ssize(call_.outputs); ++k) {
      const Matrix<float> output = matrix(call_.outputs, k, batch_.rows(), "outputs");
      prefer_huge_pages(output.data, batch_.rows() * output.stride * sizeof(float));
      batch_.zero_padding(output.data, output.stride, threads);
    }
    std::vector<int64_t> bounds = {0, batch_.size()};
    if (batch_.tokens()) {
      for (const Instruction& instruction : instructions_) check(instruction);
      const double useful = costs_.token * batch_.tokens() / kCyclesPerThread;
      threads = std::max(1., std::min<double>(threads, useful));
      if (threads > 1) segments::partition(batch_, costs_, threads, bounds);
    }
    std::vector<Worker> workers(bounds.size() - 1);
    Arena measure;
    allocate(measure, workers);
    const Scratch scratch(measure.used() * sizeof(float));
    Arena arena(scratch.as<float>());
    allocate(arena, workers);

    Barrier packed;
    parallel(workers.size(), [&](int thread, int count) {
      const FlushDenormals flush;
      for (const Weight& weight : weights_) weight.pack(thread, count);
      packed.wait(count);
      for (size_t w = thread; w < workers.size(); w += count) {
        work(workers[w], batch_.sequences().subspan(bounds[w], bounds[w + 1] - bounds[w]));
      }
    });
    add_sums(workers);
  }

 private:
  struct Weight {
    Matrix<const float> source;
    int64_t depth, width;
    bool transposed;
    float* packed = nullptr;

    void pack(int part, int parts) const {
      const int64_t units = transposed ? ceil_div(width, kWidth) : depth;
      for (int64_t u = units * part / parts; u < units * (part + 1) / parts; ++u) {
        if (transposed) {
          pack_transposed(source.from(u * kWidth, 0), width - u * kWidth, depth, packed,
                          u * kWidth);
        } else {
          pack_row(source[u], width, packed, u, depth, round_up(width, kWidth));
        }
      }
    }
  };

  // What does not differ between threads.
  struct Checked {
    BoundInstruction bound;
    Form form;
    int64_t weight;
  };

  struct Worker {
    std::vector<Matrix<float>> buffers;
    std::vector<BoundInstruction> instructions;
  };

  void check(const Instruction& in) {
    require(in.operation >= 0 && in.operation < std::ssize(operations()));
    require(in.width > 0 && in.p >= 0 && in.q >= 0 && in.phase >= phase_ && in.phase < kPhases);
    for (phase_ = in.phase; int64_t& end : std::span(ends_).subspan(phase_)) ++end;
    const Operation& operation = operations()[in.operation];
    BoundInstruction bound = {};
    bound.kernel = operation.kernel, bound.tiled = is_tiled(operation.form);
    bound.width = in.width, bound.p = in.p, bound.q = in.q, bound.r = in.r, bound.seed = call_.seed;
    int64_t widths[4] = {in.width, in.width, in.width, in.width}, weight = -1;
    auto number = [&](int64_t at) {
      require(at < std::ssize(call_.numbers));
      return call_.numbers[at];
    };
    auto part = [&](const Arrays& arrays, int64_t size) {
      const Matrix<float> found = matrix(arrays, in.p, 1, "a parameter");
      require(in.s >= 0 && in.s + size <= found.stride);
      return found.from(0, in.s);
    };
    auto indices = [&](int64_t count, int64_t limit) {
      require(in.p + count <= std::ssize(indices_));
      for (int64_t index : std::span(indices_).subspan(in.p, count)) {
        require(index >= 0 && index < limit);
      }
      return indices_.data() + in.p;
    };
    switch (operation.form) {
      case Form::kElementwise:
        break;
      case Form::kFill:
        bound.number = number(in.p);
        break;
      case Form::kParameter:
        bound.memory = part(call_.parameters, in.width);
        break;
      case Form::kStore:
        widths[0] = 0;
        [[fallthrough]];
      case Form::kLoad:
        bound.memory = matrix(widths[0] ? call_.inputs : call_.outputs, in.p, batch_.rows(), "xs");
        require(in.q + in.width <= bound.memory.stride);
        bound.memory.data += in.q;
        [[fallthrough]];
      case Form::kUniform:
        require(in.phase != kOnce);
        break;
      case Form::kGather:
        bound.indices = indices(in.width, widths[1] = in.q);
        break;
      case Form::kScatter:
        bound.indices = indices(widths[1] = in.q, in.width);
        break;
      case Form::kExpand:
        require(in.p && in.q && in.width % (in.p * in.q) == 0);
        widths[1] = in.width / in.p;
        break;
      case Form::kReduce:
        require(in.p && in.q && in.width % in.q == 0);
        widths[1] = in.width * in.p;
        break;
      case Form::kNormalize:
        require(in.p && in.width % in.p == 0);
        bound.number = number(in.q);
        break;
      case Form::kAccumulate:
        widths[0] = 0;
        bound.memory = part(call_.sums, in.width);
        break;
      case Form::kOuter:
        widths[0] = 0, widths[2] = in.q;
        bound.memory = part(call_.sums, in.width * in.q);
        break;
      case Form::kProduct:
        widths[1] = in.q;
        weight = find_weight(part(call_.parameters, in.width * in.q).data, in);
        break;
    }
    for (int k = 0; k < 4; ++k) {
      const auto [at, column] = in.operands[k];
      const bool optional = operation.form == Form::kProduct && k == 2;
      if (k > operation.arguments || (k == 0 && !widths[0]) || (optional && at < 0)) {
        require(at < 0);
        continue;
      }
      require(at >= 0 && at < std::ssize(buffers_) && column >= 0 && widths[k] > 0);
      require(column + widths[k] <= buffers_[at].width);
      const int space = bound.spaces[k] = buffers_[at].space;
      require((space != kTile || bound.tiled) && (space != kBlock || in.phase == kEachStep));
    }
    checked_.push_back({bound, operation.form, weight});

    // In cycles, roughly. A step reads each of its weights from the cache, however few its rows.
    const double vectors = ceil_div(in.width, kWidth);
    if (in.phase != kOnce) costs_.token += bound.tiled ? 2 + 2 * vectors : vectors * in.q / 2;
    if (in.phase == kEachStep) costs_.step += bound.tiled ? 20 : vectors * in.q;
  }

  int64_t find_weight(const float* data, const Instruction& in) {
    const bool transposed = in.r;
    auto found = std::ranges::find_if(weights_, [&](const Weight& w) {
      return w.source.data == data && w.depth == in.q && w.width == in.width &&
             w.transposed == transposed;
    });
    if (found != weights_.end()) return found - weights_.begin();
    weights_.push_back({{data, transposed ? in.q : in.width}, in.q, in.width, transposed});
    return weights_.size() - 1;
  }

  // The shape of the partial sum that an instruction keeps, which is empty for most.
  static std::array<int64_t, 2> partial_sum(const Checked& in) {
    if (in.form == Form::kOuter) return {in.bound.width, in.bound.q};
    return {in.form == Form::kAccumulate ? 2 : 0, in.bound.width};
  }

  void allocate(Arena& arena, std::vector<Worker>& workers) {
    for (Weight& w : weights_) w.packed = arena.take(packed_size(w.depth, w.width));
    for (Worker& worker : workers) {
      worker.buffers.clear();
      worker.instructions.clear();
      for (const auto [space, width] : buffers_) {
        worker.buffers.push_back(arena.take(heights_[space], width + kWidth));
        if (space == kShared) worker.buffers.back().stride = 0;
      }
      for (size_t i = 0; i < checked_.size(); ++i) {
        BoundInstruction& bound = worker.instructions.emplace_back(checked_[i].bound);
        for (int k = 0; k < 4; ++k) {
          const auto [at, column] = instructions_[i].operands[k];
          if (at < 0 || !worker.buffers[at].data) continue;
          bound.operands[k] = worker.buffers[at].from(0, column);
        }
        if (checked_[i].weight >= 0) bound.memory = {weights_[checked_[i].weight].packed, 0};
        if (const auto [rows, columns] = partial_sum(checked_[i]); rows) {
          bound.memory = arena.take(rows, columns);
        }
      }
    }
  }

  // Runs one phase on `count` tokens of a chunk, from its token `first` on.
  void execute(const Worker& worker, Phase phase, const segments::Chunk& chunk, int64_t first,
               int64_t count) const {
    const BoundInstruction* at = worker.instructions.data() + (phase ? ends_[phase - 1] : 0);
    const BoundInstruction* const end = worker.instructions.data() + ends_[phase];
    while (at < end) {
      const BoundInstruction* stop = at + 1;
      while (at->tiled && stop < end && stop->tiled) ++stop;
      const int64_t height = at->tiled ? heights_[kTile] : count;
      for (int64_t row = 0; row < count; row += height) {
        const Rows rows{std::min(height, count - row),
                        {0, 0, row, first + row},
                        chunk.tokens + first + row,
                        chunk.size() - first - row};
        for (const BoundInstruction* in = at; in < stop; ++in) in->kernel(*in, rows);
      }
      at = stop;
    }
  }

  void work(const Worker& worker, segments::Sequences sequences) const {
    for (size_t i = 0; i < checked_.size(); ++i) {
      const Matrix<float> memory = worker.instructions[i].memory;
      std::fill_n(memory.data, partial_sum(checked_[i])[0] * memory.stride, 0.f);
    }
    segments::Chunk chunk;
    chunk.steps = chunk.first[0] = 0;
    execute(worker, kOnce, chunk, 0, 1);
    segments::for_blocks(sequences, [&](segments::Sequences block) {
      for (size_t k = 0; k < final_.size(); ++k) {
        for (size_t b = 0; b < block.size(); ++b) {
          if (initial_[k].data) {
            std::copy_n(initial_[k][block[b].index], final_[k].stride, worker.buffers[k][b]);
          } else {
            std::fill_n(worker.buffers[k][b], final_[k].stride, 0.f);
          }
        }
      }
      segments::ChunkIterator chunks(batch_, block, nullptr, call_.reverse, false);
      while (chunks.next(chunk)) {
        execute(worker, kBefore, chunk, 0, chunk.size());
        for (int s = 0; s < chunk.steps; ++s) {
          execute(worker, kEachStep, chunk, chunk.first[s], chunk.first[s + 1] - chunk.first[s]);
        }
        execute(worker, kAfter, chunk, 0, chunk.size());
      }
      // The row of a sequence that has ended is not written again.
      for (size_t k = 0; k < final_.size(); ++k) {
        for (size_t b = 0; b < block.size(); ++b) {
          std::copy_n(worker.buffers[k][b], final_[k].stride, final_[k][block[b].index]);
        }
      }
    });
  }

  void add_sums(const std::vector<Worker>& workers) const {
    for (size_t i = 0; i < checked_.size(); ++i) {
      const auto shape = partial_sum(checked_[i]);
      if (!shape[0]) continue;
      const int64_t rows = checked_[i].form == Form::kOuter ? shape[0] : 1, columns = shape[1];
      const Matrix<float> total{checked_[i].bound.memory.data, columns};
      parallel_for(rows, ceil_div(32768, columns), workers.size(), [&](int64_t from, int64_t to) {
        for (int64_t row = from; row < to; ++row) {
          for (const Worker& worker : workers) {
            const float* part = worker.instructions[i].memory[row];
            for (int64_t j = 0; j < columns; ++j) total[row][j] += part[j];
          }
        }
      });
    }
  }

  const Operands& call_;
  const Batch batch_;
  const std::vector<Instruction> instructions_;
  const std::vector<Buffer> buffers_;
  const std::vector<int64_t> indices_;
  std::array<int64_t, kSpaces> heights_;
  std::vector<Matrix<float>> initial_, final_;
  std::vector<Checked> checked_;
  std::vector<Weight> weights_;
  std::array<int64_t, kPhases> ends_ = {};  // of each phase's instructions
  int64_t phase_ = 0;
  segments::Costs costs_ = {1, 0};
};

void run(Program program, Operands call, int threads) {
  try {
    Scan(program, call).run(threads);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(std::string("scan: ") + error.what());
  }
}

}  // namespace
}  // namespace padless::scan

namespace padless {

void bind_scan(nb::module_& m) {
  def_kernel(m, "scan", scan::run);
  m.def("scan_operations", [] {
    nb::list names;
    for (const scan::Operation& operation : scan::operations()) names.append(operation.name);
    return names;
  });
}

}  // namespace padless
