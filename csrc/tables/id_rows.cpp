// Reading and initializing the rows of a table in which any int64 is an id.
// padless/distributed/_initializers.py defines the initial rows in plain PyTorch.
#include "core/array.h"
#include "core/rows.h"
#include "tables/id_hash.h"

namespace padless {
namespace {

// The row that an id starts with. Each element is rounded once, so every machine gives the same.
template <class T>
class Initializer {
 public:
  // `values` is None, or [1 or width, choices]: an element is then one of its column's choices.
  // Otherwise it is the sum of four random 16-bit numbers, centred and scaled: near to normal.
  Initializer(int64_t width, uint64_t seed, double scale, const Array& values)
      : width_(width), seed_(seed), scale_(scale) {
    if (!values) return;
    choices_ = values.size(1), stride_ = values.size(0) == 1 ? 0 : choices_;
    values_ = values.data<Wide<T>>("values", {stride_ ? width : 1, choices_});
    require(choices_ > 0, "an initializer has no values.");
    scale_ = 1;
  }

  void operator()(T* out, int64_t id) const {
    const uint64_t key = mix(mix(id) ^ seed_);
    for (int64_t first = 0; first < width_; first += kIdBlock) {
      const int64_t block = std::min(kIdBlock, width_ - first);
      Wide<T> drawn[kIdBlock];
      auto bits = [=](int64_t c) { return mix(key + (first + c) * kGolden); };
      if (values_) {
        for (int64_t c = 0; c < block; ++c) {
          drawn[c] = values_[(first + c) * stride_ + ((bits(c) & 0xffff) * choices_ >> 16)];
        }
      } else {
        for (int64_t c = 0; c < block; ++c) {
          const uint64_t pairs = (bits(c) & 0xffff0000ffff) + (bits(c) >> 16 & 0xffff0000ffff);
          drawn[c] = int32_t(pairs + (pairs >> 32)) - 2 * 0xffff;
        }
      }
      copy_row(out + first, drawn, block, scale_);
    }
  }

 private:
  int64_t width_, choices_ = 0, stride_ = 0;
  uint64_t seed_;
  Wide<T> scale_;
  const Wide<T>* values_ = nullptr;
};

// Calls visit(i, table[rows[i]]), with null for a row that is out of range.
template <class T, class Visit>
void for_each_row(const Array& table_array, const Array& row_array, int threads, Visit visit) {
  const int64_t height = table_array.size(0), width = table_array.size(1), n = row_array.numel();
  T* table = table_array.data<T>("the table", {height, width});
  const int64_t* rows = row_array.data<int64_t>("rows", {n});
  auto stored = [=](int64_t i) { return uint64_t(rows[i]) < uint64_t(height); };
  parallel_for(n, 1 + 65536 / row_cost(width), threads, [=](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      if (i + kRowsAhead < last && stored(i + kRowsAhead)) {
        prefetch_row(table + rows[i + kRowsAhead] * width, width);
      }
      visit(i, stored(i) ? table + rows[i] * width : nullptr);
    }
  });
}

// out[i] = table[rows[i]]; or the initial row of ids[i] where rows[i] is -1; or zeros below that.
void read_rows(Array table, Array row_array, Array id_array, uint64_t seed, double scale,
               Array values, Array out_array, int threads) {
  with_float_type(table, [&]<class T>(T) {
    const int64_t n = id_array.numel(), width = table.size(1);
    const int64_t* ids = id_array.data<int64_t>("ids", {n});
    const int64_t* rows = row_array.data<int64_t>("rows", {n});
    T* out = out_array.data<T>("out", {n, width});
    const Initializer<T> initialize(width, seed, scale, values);
    for_each_row<T>(table, row_array, threads, [=](int64_t i, const T* row) {
      if (row) return copy_row(out + i * width, row, width);
      rows[i] == -1 ? initialize(out + i * width, ids[i]) : fill_row(out + i * width, 0, width);
    });
  });
}

// table[rows[i]] = the initial row of ids[i]. The rows are distinct.
void initialize_rows(Array table, Array row_array, Array id_array, uint64_t seed, double scale,
                     Array values, int threads) {
  with_float_type(table, [&]<class T>(T) {
    const int64_t* ids = id_array.data<int64_t>("ids", {row_array.numel()});
    const Initializer<T> initialize(table.size(1), seed, scale, values);
    for_each_row<T>(table, row_array, threads, [=](int64_t i, T* row) {
      if (row) initialize(row, ids[i]);
    });
  });
}

// table[rows] = value. The rows are distinct.
void fill_rows(Array table, Array row_array, double value, int threads) {
  with_float_type(table, [&]<class T>(T) {
    const int64_t width = table.size(1);
    for_each_row<T>(table, row_array, threads, [=](int64_t, T* row) {
      if (row) fill_row(row, value, width);
    });
  });
}

}  // namespace

void bind_id_rows(nb::module_& m) {
  def_kernel(m, "read_rows", read_rows);
  def_kernel(m, "initialize_rows", initialize_rows);
  def_kernel(m, "fill_rows", fill_rows);
}

}  // namespace padless
