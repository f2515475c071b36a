// Softmax, sums and running sums along each row, for each column by itself.
//
//   x        [N, D]            float32 or 16-bit
//   offsets  [B + 1]
//   out      [N, D] or [B, D]  like x; every element is written
//
// Consecutive short rows are taken together as a float32 block in cache, where a row is worked
// on in whole vectors: what a store spills past its end is overwritten by the next row. A row that
// outgrows a block is cut into pieces, which are summarized in parallel, merged in float64, and
// then written in parallel. Blocks depend on the offsets alone, so results do not depend on the
// thread count.
#include <nanobind/stl/string_view.h>

#include <cmath>
#include <limits>
#include <utility>

#include "core/activations.h"
#include "core/array.h"
#include "core/rows.h"
#include "segments/offsets.h"

namespace padless::segments {
namespace {

enum class Function { kSoftmax, kLogSoftmax, kLogSumExp, kSum, kSumEach, kCumsum, kReverseCumsum };

constexpr std::string_view kNames[] = {"softmax",  "log_softmax", "logsumexp",     "sum",
                                       "sum_each", "cumsum",      "reverse_cumsum"};

constexpr int kW = kLanes<float>;
constexpr auto kLaneIndices = std::make_index_sequence<kW>{};
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kMostColumns = 64;  // of a block; wider items are taken in several
// Below this size a block's exponentials and their sums are finite with no shift by the maximum.
constexpr float kSafeExponent = 40;

// A row's place in a block, in floats.
struct Span {
  int64_t begin, end;
};

// What a row comes to in each lane: its maximum, and the sum of its items or of their exponentials.
struct Summary {
  Floats top, total;
};

PADLESS_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

PADLESS_INLINE Floats finite_or_zero(Floats x) { return x - x == 0 ? x : Floats{}; }

// How a block is laid out. Items of `Width` 1, 2 or 4 lie end to end, several in a vector. With
// `Width` 0 each is padded to whole vectors, and `stride` floats long.
template <int Width>
struct Block {
  int64_t stride;

  int64_t vector_columns() const { return Width ? kW : stride; }

  // Two vectors a turn, so that most short rows take one and the branch is predicted.
  template <class Body>
  PADLESS_INLINE void for_vectors(Span row, Body body) const {
    for (int64_t i = row.begin; i < row.end; i += Width ? 2 * kW : stride) {
      body(i);
      if (Width) body(i + kW);
    }
  }

  // Each column's result, in every lane that holds that column.
  template <class Read, class Combine>
  PADLESS_INLINE Floats reduce(Span row, float start, Read read, Combine combine) const {
    Floats result = splat(start);
    for_vectors(row, [&](int64_t i) {
      const bool all = Width == 0;
      result = combine(result, all ? read(i) : first_lanes(read(i), row.end - i, start));
    });
    if constexpr (Width > 0) result = fold<Width>(result, combine, kLaneIndices);
    return result;
  }

  PADLESS_INLINE void running_sum(Span row, const float* in, float* out, Floats before) const {
    Floats carry{};
    for_vectors(row, [&](int64_t i) {
      Floats sums = load(in + i);
      if constexpr (Width > 0) sums = prefix<Width>(sums, kLaneIndices);
      store(out + i, sums + carry + before);
      if constexpr (Width > 0) sums = last_item(sums, kLaneIndices);
      carry += sums;
    });
  }

 private:
  static PADLESS_INLINE Floats first_lanes(Floats x, int32_t count, float other) {
    constexpr auto lane = []<size_t... I>(std::index_sequence<I...>) {
      return Vec<int32_t>{I...};
    }(kLaneIndices);
    return lane < count ? x : splat(other);
  }

  template <int Distance, class Combine, size_t... I>
  static PADLESS_INLINE Floats fold(Floats x, Combine combine, std::index_sequence<I...> lanes) {
    if constexpr (Distance >= kW) {
      return x;
    } else {
      return fold<2 * Distance>(combine(x, shuffle<(I ^ Distance)...>(x, x)), combine, lanes);
    }
  }

  template <int Distance, size_t... I>
  static PADLESS_INLINE Floats prefix(Floats x, std::index_sequence<I...> lanes) {
    if constexpr (Distance >= kW) {
      return x;
    } else {
      const Floats earlier = shuffle<(I < Distance ? kW + I : I - Distance)...>(x, Floats{});
      return prefix<2 * Distance>(x + earlier, lanes);
    }
  }

  template <size_t... I>
  static PADLESS_INLINE Floats last_item(Floats x, std::index_sequence<I...>) {
    return shuffle<(kW - Width + I % Width)...>(x, x);
  }
};

// Items [begin, end) in columns [column, column + kMostColumns): rows [first, last), or a piece of
// the long row `first`, whose summary is then at `summary`.
struct Job {
  int64_t first, last, begin, end, column, summary = -1;
};

// The tensors. Only copying to and from them depends on their dtype.
struct Tensors {
  const void* x;
  void* out;
  int64_t width;
  bool is_float32;
  // `count` elements of each of `items` items, from element `at` on, and floats `stride` apart.
  void (*read)(const Tensors&, int64_t at, int64_t items, int64_t count, float* to, int64_t stride);
  void (*write)(const Tensors&, int64_t at, int64_t items, int64_t count, const float* from,
                int64_t stride);
};

template <class T>
void read_items(const Tensors& tensors, int64_t at, int64_t items, int64_t count, float* to,
                int64_t stride) {
  const T* from = static_cast<const T*>(tensors.x) + at;
  if (stride == tensors.width) return copy_row(to, from, items * stride);
  for (; items > 0; --items, from += tensors.width, to += stride) {
    for (int64_t c = 0; c < count; c += kW) store(to + c, load(from + c, count - c));
  }
}

template <class T>
void write_items(const Tensors& tensors, int64_t at, int64_t items, int64_t count,
                 const float* from, int64_t stride) {
  T* to = static_cast<T*>(tensors.out) + at;
  if (stride == tensors.width) return copy_row(to, from, items * stride);
  for (; items > 0; --items, to += tensors.width, from += stride) copy_row(to, from, count);
}

template <int Width>
class Worker {
 public:
  Worker(Function function, const Tensors& tensors, const int64_t* offsets, Summary* summaries,
         int64_t limit, float* buffers, int64_t buffer_size)
      : function_(function),
        tensors_(tensors),
        offsets_(offsets),
        summaries_(summaries),
        limit_(limit),
        first_buffer_(buffers),
        second_buffer_(buffers + buffer_size),
        powers_(buffers + 2 * buffer_size) {}

  // The first pass over a piece of a long row.
  void summarize_piece(const Job& job) {
    read(job);
    const bool unshifted = function_ == Function::kSoftmax && take_powers();
    for (int64_t c = 0; c < block_.vector_columns(); c += kW) {
      summaries_[job.summary + c / kW] =
          unshifted ? Summary{Floats{}, sum_of_powers({c, size_})} : summarize({c, size_});
    }
  }

  void run(const Job& job) {
    read(job);
    if (job.summary >= 0) {
      for (int64_t c = 0; c < block_.vector_columns(); c += kW) {
        finish(job, job.first, {c, size_}, c, summaries_[job.summary + c / kW]);
      }
    } else if (function_ == Function::kSoftmax && take_powers()) {
      normalize_powers(job);
    } else if (function_ >= Function::kCumsum) {
      for_rows(job, [&](int64_t, Span row, int64_t) {
        block_.running_sum(row, in_, results_, Floats{});
      });
    } else {
      for_rows(job,
               [&](int64_t b, Span row, int64_t c) { finish(job, b, row, c, summarize(row)); });
    }
    if (!reduces()) write(job);
  }

 private:
  bool reduces() const { return function_ == Function::kLogSumExp || function_ == Function::kSum; }
  bool reversed() const { return function_ == Function::kReverseCumsum; }

  // Reversing a block also reverses each item's columns, which `write` puts back.
  void read(const Job& job) {
    columns_ = std::min(kMostColumns, tensors_.width - job.column);
    block_.stride = Width ? Width : round_up(columns_, kW);
    size_ = (job.end - job.begin) * block_.stride;
    const int64_t at = job.begin * tensors_.width + job.column;
    // Float32 tensors that are laid out like the block are used where they lie, unless a vector
    // would spill out of this thread's part of them.
    const bool in_place = tensors_.is_float32 && block_.stride == tensors_.width && !reversed() &&
                          at + size_ + 2 * kW <= limit_;
    in_ = in_place ? static_cast<const float*>(tensors_.x) + at : first_buffer_;
    results_ = in_place && !reduces() ? static_cast<float*>(tensors_.out) + at : second_buffer_;
    if (in_place) return;
    tensors_.read(tensors_, at, job.end - job.begin, columns_, first_buffer_, block_.stride);
    fill_row(first_buffer_ + size_, 0.f, 2 * kW);
    if (reversed()) std::reverse(first_buffer_, first_buffer_ + size_);
  }

  void write(const Job& job) const {
    if (results_ != second_buffer_) return;
    if (reversed()) std::reverse(results_, results_ + size_);
    tensors_.write(tensors_, job.begin * tensors_.width + job.column, job.end - job.begin, columns_,
                   results_, block_.stride);
  }

  // Calls body(row, its span, the vector's first column), in the order of the block's memory.
  template <class Body>
  PADLESS_INLINE void for_rows(const Job& job, Body body) const {
    const int64_t stride = Width ? Width : block_.stride, columns = block_.vector_columns();
    const int64_t step = reversed() ? -1 : 1, size = size_, *offsets = offsets_;
    int64_t b = reversed() ? job.last - 1 : job.first;
    for (int64_t left = job.last - job.first, begin = 0; left > 0; --left, b += step) {
      // The bound holds even if another thread writes to the offsets.
      const int64_t length = uint64_t(offsets[b + 1]) - offsets[b];
      const int64_t end = std::min(size, begin + std::clamp<int64_t>(length, 0, size) * stride);
      for (int64_t c = 0; c < columns; c += kW) body(b, Span{begin + c, end}, c);
      begin = end;
    }
  }

  PADLESS_INLINE Summary summarize(Span row) const {
    const float* in = in_;
    auto item = [=](int64_t i) { return load(in + i); };
    if (function_ > Function::kLogSumExp)
      return {Floats{}, block_.reduce(row, 0, item, std::plus{})};
    const Floats top = block_.reduce(row, -kInfinity, item, larger), shift = finite_or_zero(top);
    auto power = [=](int64_t i) { return exp_nonpositive(clamp(item(i) - shift, -88, 0)); };
    return {top, block_.reduce(row, 0, power, std::plus{})};
  }

  PADLESS_INLINE void finish(const Job& job, int64_t b, Span row, int64_t c,
                             Summary summary) const {
    const auto [top, total] = summary;
    auto map = [&, in = in_, results = results_](auto function) {
      block_.for_vectors(row, [&](int64_t i) { store(results + i, function(load(in + i))); });
    };
    // As in torch, an infinite maximum makes the whole row NaN.
    auto spoiled = [&] { return summary.top - summary.top; };
    switch (function_) {
      case Function::kSoftmax:
        return map([top = top, scale = 1 / total + spoiled()](Floats x) {
          return exp_nonpositive(x - top) * scale;
        });
      case Function::kLogSoftmax:
        return map(
            [top = top, size = logarithm(total) + spoiled()](Floats x) { return x - top - size; });
      case Function::kSumEach:
        return map([total = total](Floats) { return total; });
      case Function::kLogSumExp:
      case Function::kSum:
        store(results_, function_ == Function::kSum ? total : top + logarithm(total));
        return tensors_.write(tensors_, b * tensors_.width + job.column + c, 1,
                              std::min<int64_t>(kW, columns_ - c), results_, 0);
      default:
        return block_.running_sum(row, in_, results_, total);
    }
  }

  static PADLESS_INLINE Floats logarithm(Floats x) {
    Floats result{};
    for (int i = 0; i < kW; ++i)
      result[i] = Width && i >= Width ? result[i - Width] : std::log(x[i]);
    return result;
  }

  // Takes the block's exponentials in one pass, whatever its rows, if they need no shift. NaN may
  // be among them: it spoils its own row either way.
  bool take_powers() const {
    const float* in = in_;
    float* powers = powers_;
    Floats top{};
    for (int64_t i = 0, size = size_; i < size; i += kW) {
      const Floats x = load(in + i, size - i);
      const Exponential e(x);
      store(powers + i, e.scale * e.rest + e.scale);
      top = larger((Floats)((Words)x & 0x7fffffff), top);
    }
    for (int i = 0; i < kW; ++i) {
      if (top[i] > kSafeExponent) return false;
    }
    return true;
  }

  PADLESS_INLINE Floats sum_of_powers(Span row) const {
    return block_.reduce(
        row, 0, [powers = powers_](int64_t i) { return load(powers + i); }, std::plus{});
  }

  void normalize_powers(const Job& job) const {
    for_rows(job, [&, powers = powers_, results = results_](int64_t, Span row, int64_t) {
      const Floats scale = 1 / sum_of_powers(row);
      block_.for_vectors(row, [=](int64_t i) { store(results + i, load(powers + i) * scale); });
    });
  }

  const Function function_;
  const Tensors& tensors_;
  const int64_t* const offsets_;
  Summary* const summaries_;
  const int64_t limit_;  // the element of `x` at which this thread's part ends
  float *const first_buffer_, *const second_buffer_, *const powers_;
  const float* in_ = nullptr;
  float* results_ = nullptr;
  Block<Width> block_{};
  int64_t columns_ = 0, size_ = 0;
};

// Replaces the summaries of one long row's `pieces`, which are `stride` apart, with what each piece
// needs: the whole row's, or for a running sum the total of the pieces before it.
void merge(Function function, Summary* summaries, int64_t pieces, int64_t stride) {
  const bool reversed = function == Function::kReverseCumsum;
  for (int lane = 0; lane < kW; ++lane) {
    float top = -kInfinity;
    for (int64_t p = 0; p < pieces; ++p)
      top = std::max<float>(top, summaries[p * stride].top[lane]);
    double total = 0;
    for (int64_t p = 0; p < pieces; ++p) {
      Summary& piece = summaries[(reversed ? pieces - 1 - p : p) * stride];
      const float its_top = piece.top[lane], its_total = piece.total[lane];
      piece.total[lane] = total;
      total += its_total * (its_top == top ? 1 : std::exp(double(its_top) - top));
    }
    for (int64_t p = 0; function < Function::kCumsum && p < pieces; ++p) {
      summaries[p * stride].top[lane] = top;
      summaries[p * stride].total[lane] = total;
    }
  }
}

template <int Width>
void run(Function function, const Tensors& tensors, const int64_t* offsets, int64_t count,
         int64_t total, int threads) {
  const int64_t width = tensors.width;
  const int64_t stride = Width ? Width : round_up(std::min(width, kMostColumns), kW);
  // Narrow items stay in the L1 cache. Wide ones take the L2, so that most rows still fit.
  const int64_t items = Width ? 2048 / Width : std::min<int64_t>(2048, 32768 / stride);
  const int64_t vectors = ceil_div(stride, kW);
  const bool reduces = function == Function::kLogSumExp || function == Function::kSum;

  std::vector<Job> jobs;
  std::vector<std::pair<int64_t, int64_t>> long_rows;  // the first summary, and the pieces
  int64_t summaries = 0;
  for (int64_t first = 0, last; first < count; first = last) {
    const int64_t begin = std::clamp<int64_t>(offsets[first], 0, total);
    const int64_t* bound = offsets + std::min(count, first + items) + 1;
    last =
        std::max(std::upper_bound(offsets + first, bound, begin + items) - offsets - 1, first + 1);
    const int64_t end = std::clamp(offsets[last], begin, total);
    for (int64_t column = 0; column < width; column += kMostColumns) {
      if (end - begin <= items) {
        jobs.push_back({first, last, begin, end, column});
        continue;
      }
      long_rows.emplace_back(summaries, ceil_div(end - begin, items));
      for (int64_t at = begin; at < end; at += items, summaries += vectors) {
        jobs.push_back({first, last, at, std::min(at + items, end), column, summaries});
      }
    }
  }

  threads = Tasks::threads_for(total * width + 16 * count, threads);
  const int64_t buffer_size = std::min(items, total) * stride + 2 * kW;
  const Buffers<float> buffers(3 * buffer_size, threads);
  std::vector<Summary> summary(summaries);
  auto for_jobs = [&](auto body) {
    parallel(threads, [&](int thread, int given) {
      const size_t first = jobs.size() * thread / given, last = jobs.size() * (thread + 1) / given;
      if (first == last) return;
      Worker<Width> worker(function, tensors, offsets, summary.data(), jobs[last - 1].end * width,
                           buffers.get(thread, 0), buffer_size);
      for (size_t j = first; j < last; ++j) body(worker, j);
    });
  };
  if (summaries) {
    for_jobs([&](auto& worker, size_t j) {
      if (jobs[j].summary >= 0) worker.summarize_piece(jobs[j]);
    });
    for (auto [at, pieces] : long_rows) {
      for (int64_t v = 0; v < vectors; ++v) merge(function, &summary[at + v], pieces, vectors);
    }
  }
  for_jobs([&](auto& worker, size_t j) {
    const bool later_piece =
        j > 0 && jobs[j - 1].first == jobs[j].first && jobs[j - 1].column == jobs[j].column;
    if (!(reduces && later_piece)) worker.run(jobs[j]);
  });
}

void along_rows(std::string_view name, Array x, Array offsets, Array out, int threads) {
  const auto function = Function(std::find(std::begin(kNames), std::end(kNames), name) - kNames);
  if (function > Function::kReverseCumsum) throw std::invalid_argument("no such function.");
  const int64_t total = x.size(0), width = x.size(1), count = offsets.numel() - 1;
  const int64_t* bounds = offsets.data<int64_t>("offsets", {std::max<int64_t>(count, 0) + 1});
  check_offsets(std::string(name), bounds, count, total);
  const int64_t rows =
      function == Function::kLogSumExp || function == Function::kSum ? count : total;
  with_float_type(x, [&]<class T>(T) {
    if constexpr (std::is_same_v<T, double>) {
      throw std::invalid_argument("x must not be float64.");
    } else {
      T* result = out.data<T>("out", {rows, width});
      prefer_huge_pages(result, rows * width * sizeof(T));
      const auto kernel = width == 1 ? run<1> : width == 2 ? run<2> : width == 4 ? run<4> : run<0>;
      if (width)
        kernel(function,
               {x.data<T>("x", {total, width}), result, width, std::is_same_v<T, float>,
                read_items<T>, write_items<T>},
               bounds, count, total, threads);
    }
  });
}

}  // namespace
}  // namespace padless::segments

namespace padless {

void bind_along_rows(nb::module_& m) { def_kernel(m, "along_rows", segments::along_rows); }

}  // namespace padless
