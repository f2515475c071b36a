// The lookup op on int8 tables, which have no gradient.
//
//   codes, scales  for each table, [V, D] and [V, 1]
//   the result     [B, width] float32
#include <array>
#include <utility>

#include "core/new_tensor.h"
#include "tables/int8_table.h"
#include "tables/one_lookup.h"
#include "tables/row_sums.h"

namespace padless {
namespace {

// A lookup, with its table and its columns of the result.
struct Bags {
  const Lookup<float>& lookup;
  Int8Table table;
  float max_norm;
  Matrix<float> out;

  // What the codes of a row are multiplied by.
  float scale(int64_t id) const {
    const float stored = table.scale(id);
    if (max_norm < 0) return stored;
    const float norm = std::sqrt(dot(table.codes[id], table.codes[id], lookup.width));
    return norm * stored > max_norm ? max_norm / norm : stored;
  }

  PADLESS_INLINE void prefetch(int64_t i) const {
    if (i < 0 || i >= lookup.count) return;
    prefetch_row(address(table.codes, lookup.ids[i]), lookup.width);
    __builtin_prefetch(address(table.scales, lookup.ids[i]));
  }
};

// The Job, for sum_rows, of sum, mean and sqrtn. `kBare` has int64 ids and no weights.
template <bool kBare>
struct Int8Sums {
  static constexpr Tiles kTiles = kBare ? Tiles::kShort : Tiles::kFew;

  const Code* values;
  int64_t row_stride;
  Matrix<const float> scales;
  std::conditional_t<kBare, const int64_t*, Ids> ids;
  const int64_t* offsets;
  const float* weights;
  int64_t count, rows, padding;
  const Lookup<float>& lookup;
  bool plain;
  float* out;
  int64_t stride;
  bool* sound;  // cleared by an id that is out of range

  int64_t start(int64_t bag) const { return offsets[bag]; }
  float* result(int64_t bag) const { return out + bag * stride; }
  float scale(int64_t i) const { return *scales[ids[i]] * (!kBare && weights ? weights[i] : 1); }

  bool skips(int64_t i) const {
    const bool outside = uint64_t(ids[i]) >= uint64_t(rows);
    if (outside) *sound = false;
    return outside || ids[i] == padding;
  }

  // This is asked ahead of time too, which is the moment to fetch the scale.
  uint64_t offset(int64_t i) const {
    __builtin_prefetch(address(scales, ids[i]));
    return uint64_t(ids[i]) * row_stride;
  }

  auto finish(int64_t bag, int64_t terms) const {
    float divisor = lookup.mode == kMean ? terms : std::sqrt(float(terms));
    if (!kBare && weights) divisor = lookup.divisor(offsets[bag], offsets[bag + 1]);
    return [=](Floats sum) { return splat(divisor) == 0 ? Floats{} : sum / divisor; };
  }
};

// Returns whether the ids were in range.
bool sum_bags(const Bags& bags, int64_t first, int64_t last) {
  bool sound = true;
  const Lookup<float>& lookup = bags.lookup;
  const Int8Table& table = bags.table;
  auto sum = [&]<class Id>(Id ids) {
    const Int8Sums<std::is_pointer_v<Id>> job{table.codes.data,    table.codes.stride,
                                              table.scales,        ids,
                                              lookup.offsets,      lookup.weights,
                                              lookup.count,        lookup.rows,
                                              lookup.padding,      lookup,
                                              lookup.mode == kSum, bags.out.data,
                                              bags.out.stride,     &sound};
    sum_rows<Code>(job, first, last, lookup.width);
  };
  lookup.ids.visit([&]<class Id>(Id ids) {
    if constexpr (std::is_same_v<Id, const int64_t*>) {
      if (!lookup.weights) return sum(ids);
    }
    sum(lookup.ids);
  });
  return sound;
}

// Max, min, and the sums that have a max_norm. The result grows where it will lie.
void reduce_bag(const Bags& bags, int64_t bag) {
  const Lookup<float>& lookup = bags.lookup;
  const int64_t begin = lookup.offsets[bag], end = lookup.offsets[bag + 1], width = lookup.width;
  const Mode mode = lookup.mode;
  const float divisor = lookup.divisor(begin, end);
  float* const out = bags.out[bag];
  bool is_first = true;
  for (int64_t i = begin; i < end && divisor != 0; ++i) {
    bags.prefetch(i + 2 * kRowsAhead);
    const int64_t id = lookup.ids[i];
    if (lookup.skips(id)) continue;
    const Code* const row = bags.table.codes[id];
    const float scale = bags.scale(id) * (lookup.weights ? lookup.weights[i] : 1) / divisor;
    if (std::exchange(is_first, false)) {
      copy_row(out, row, width, scale);
      continue;
    }
    for_vectors<float>(0, width, [=](int64_t c, auto lanes) {
      const Floats x = load(row + c, lanes) * scale, old = load(out + c, lanes);
      const Floats extreme = mode == kMax ? (x > old ? x : old) : (x < old ? x : old);
      store(out + c, mode <= kSqrtn ? old + x : extreme, lanes);
    });
  }
  if (is_first) fill_row(out, 0, width);
}

// First, last, and a row for each id.
void take_rows(const Bags& bags, int64_t first, int64_t last) {
  const Lookup<float>& lookup = bags.lookup;
  auto position = [&](int64_t bag) {
    return lookup.mode == kEach ? bag : lookup.chosen(lookup.offsets[bag], lookup.offsets[bag + 1]);
  };
  for (int64_t bag = first; bag < last; ++bag) {
    if (bag + 2 * kRowsAhead < last) bags.prefetch(position(bag + 2 * kRowsAhead));
    if (const int64_t i = position(bag); i >= 0) {
      const int64_t id = lookup.ids[i];
      copy_row(bags.out[bag], bags.table.codes[id], lookup.width, bags.scale(id));
    } else {
      fill_row(bags.out[bag], 0, lookup.width);
    }
  }
}

// Returns whether the ids and offsets were sound.
bool look_up(const Bags& bags, int64_t first, int64_t last) {
  const Lookup<float>& lookup = bags.lookup;
  if (!lookup.has_sound_offsets(first, last)) return false;
  if (lookup.mode <= kSqrtn && bags.max_norm < 0) return sum_bags(bags, first, last);
  if (!lookup.has_sound_ids(first, last)) return false;
  if (lookup.mode >= kFirst) {
    take_rows(bags, first, last);
  } else {
    for (int64_t bag = first; bag < last; ++bag) reduce_bag(bags, bag);
  }
  return true;
}

// `args.tables` has the codes. The last axis of `shape` is the width, and the others hold the bags.
nb::object run(CallArgs& args, const Array* scales, std::span<const int64_t> shape, int threads) {
  std::vector<Int8Table> tables;
  for (Array& codes : args.tables) {
    const auto [rows, width] = args.shape(tables.size());
    tables.emplace_back(std::exchange(codes, {}), scales[tables.size()], rows, width);
  }
  std::vector<float> max_norms;
  for (LookupArgs& each : args.lookups) max_norms.push_back(std::exchange(each.max_norm, -1));
  int64_t count = 1;
  for (int64_t size : shape.first(shape.size() - 1)) count *= size;
  const CheckedCall<float> call = checked_call<float>(args, count, true);
  if (call.width != shape.back()) throw std::invalid_argument("the result has the wrong width.");
  const NewTensor out(shape);

  std::atomic<bool> sound = true;
  {
    const nb::gil_scoped_release release;
    for_each_range(call, threads, [&](int, const auto& lookup, int64_t first, int64_t last) {
      const float max_norm = max_norms[&lookup - call.lookups.data()];
      const Bags bags{
          lookup, tables[lookup.table], max_norm, {out.data + lookup.column, call.width}};
      if (!look_up(bags, first, last)) sound = false;
    });
  }
  if (sound) return out.tensor;
  checked_call<float>(args, count);
  throw std::invalid_argument("ids or offsets changed during an int8 lookup.");
}

nb::object int8_lookup(CallArgs args, const std::vector<Array>& scales, int64_t bags, int64_t width,
                       int threads) {
  if (scales.size() != args.tables.size() || bags < 0) {
    throw std::invalid_argument("the kernel cannot take these arguments.");
  }
  return run(args, scales.data(), std::array{bags, width}, threads);
}

// For kEach, `ids` may have up to three dimensions.
nb::object int8_lookup_one(Array codes, Array scales, Array ids, Array offsets, bool has_last,
                           Array weights, int mode, int64_t padding, int threads) {
  if (mode != kEach) {
    const int64_t bags = offsets ? std::max<int64_t>(offsets.numel() - has_last, 0) : ids.size(0);
    OneLookup one(codes, ids, offsets, weights, mode, padding, bags);
    return run(one.args, &scales, std::array{bags, codes.size(1)}, threads);
  }
  if (!ids || ids.ndim() > 3) throw std::invalid_argument("the ids do not fit.");
  int64_t shape[4];
  for (int axis = 0; axis < ids.ndim(); ++axis) shape[axis] = ids.size(axis);
  shape[ids.ndim()] = codes.size(1);
  CallArgs args = OneLookup::args_of(codes, {0, ids, {}, {}, kEach, -1, -1});
  return run(args, &scales, {shape, shape + ids.ndim() + 1}, threads);
}

}  // namespace

void bind_int8_lookup(nb::module_& m) {
  const auto any = nb::arg().none();
  m.def("int8_lookup", int8_lookup);
  m.def("int8_lookup_one", int8_lookup_one, any, any, any, any, any, any, any, any, any);
}

}  // namespace padless
