// The lookup op's forward pass, and the gradients that need no grouping of ids.
//
//   out, grad  [B, width]   every element of `out` is written
//   argmax     [B, width]   int32: for max and min, the place in its bag of the row that was taken
#include "tables/lookup.h"

#include "tables/one_lookup.h"
#include "tables/row_sums.h"

namespace padless {
namespace {

template <class T>
__attribute__((noinline)) Wide<T> weighted_divisor(const Lookup<T>& lookup, int64_t bag) {
  return lookup.divisor(lookup.offsets[bag], lookup.offsets[bag + 1]);
}

// The Job, for sum_rows, of sum, mean and sqrtn. It checks each id as it uses it, which costs
// nothing beside the row's cache miss.
template <class T, class Id, bool kScaled>
struct BagSums {
  using W = Wide<T>;
  static constexpr Tiles kTiles =
      std::is_same_v<Id, Ids>                                                      ? Tiles::kFew
      : std::is_same_v<T, float> && !kScaled && std::is_same_v<Id, const int64_t*> ? Tiles::kMany
                                                                                   : Tiles::kShort;

  const T* values;
  Id ids;
  const int64_t* offsets;
  int64_t count, rows, width, padding;
  const W* scales;  // each weight times what max_norm does to its row, or a single 1
  int64_t scaled;   // all ones, or 0 for that single 1
  bool plain;       // whether a bag's result is its sum
  const Lookup<T>& lookup;
  W empty;
  T* out;
  int64_t stride;
  bool* sound;  // cleared by an id that is out of range

  int64_t start(int64_t bag) const { return offsets[bag]; }
  uint64_t offset(int64_t i) const { return uint64_t(ids[i]) * width; }
  T* result(int64_t bag) const { return out + bag * stride; }
  W scale(int64_t i) const { return kScaled ? scales[i & scaled] : 1; }

  bool skips(int64_t i) const {
    const int64_t id = ids[i];
    if (uint64_t(id) < uint64_t(rows)) [[likely]]
      return kTiles != Tiles::kMany && id == padding;
    *sound = false;
    return true;
  }

  PADLESS_INLINE auto finish(int64_t bag, int64_t terms) const {
    W divisor = lookup.mode == kSum    ? terms > 0
                : lookup.mode == kMean ? terms
                                       : std::sqrt(W(terms));
    if (kScaled && lookup.weights && terms) divisor = weighted_divisor(lookup, bag);
    const Vec<W> otherwise = splat(terms ? W(0) : empty);
    return [=](Vec<W> sum) { return splat(divisor) == 0 ? otherwise : sum / divisor; };
  }
};

// Returns whether the ids were in range. `clipped` has room for a scale for each id, if the lookup
// has a max_norm.
template <class T>
bool sum_bags(const Lookup<T>& lookup, int64_t first, int64_t last, Wide<T>* clipped, Wide<T> empty,
              T* out, int64_t stride) {
  const Wide<T>* weights = lookup.weights;
  if (lookup.clips() && !lookup.has_sound_ids(first, last)) return false;
  for (int64_t i = lookup.start(first); lookup.clips() && i < lookup.start(last); ++i) {
    lookup.prefetch_after(i);
    clipped[i] = lookup.clip(lookup.row(lookup.ids[i])) * (weights ? weights[i] : 1);
  }
  const Wide<T> one = 1, *scales = lookup.clips() ? clipped : weights;
  bool sound = true;
  auto sum = [&]<class Id, bool kScaled>(Id ids, std::bool_constant<kScaled>) {
    const BagSums<T, Id, kScaled> job{lookup.values,
                                      ids,
                                      lookup.offsets,
                                      lookup.count,
                                      lookup.rows,
                                      lookup.width,
                                      lookup.padding,
                                      scales ? scales : &one,
                                      scales ? -1 : 0,
                                      lookup.mode == kSum && empty == 0,
                                      lookup,
                                      empty,
                                      out,
                                      stride,
                                      &sound};
    sum_rows<T>(job, first, last, lookup.width);
  };
  // Loading a scale, looking for padding, or asking what kind the ids are, each costs a short bag
  // 5 to 10%. Only the usual cases are worth the build time of a loop that does without.
  lookup.ids.visit([&]<class Id>(Id ids) {
    constexpr bool kFloat = std::is_same_v<T, float>, kInt64 = std::is_same_v<Id, const int64_t*>;
    if constexpr (kFloat || std::is_same_v<T, BFloat16> || (kInt64 && sizeof(T) == 2)) {
      if (!scales && !(kFloat && kInt64 && lookup.padded)) return sum(ids, std::false_type{});
    }
    if constexpr (kFloat && kInt64) {
      sum(ids, std::true_type{});
    } else {
      sum(lookup.ids, std::true_type{});
    }
  });
  return sound;
}

// A min is the max of the negated rows. `best` and `place` are working memory.
template <class T>
void take_extreme(const Lookup<T>& lookup, int64_t bag, Wide<T> empty, Wide<T>* best,
                  Wide<T>* place, T* out, int32_t* argmax) {
  using W = Wide<T>;
  using Places = decltype(Vec<W>{} < Vec<W>{});
  const int64_t begin = lookup.offsets[bag], end = lookup.offsets[bag + 1], width = lookup.width;
  const W sign = lookup.mode == kMax ? 1 : -1;
  Places none = Places{} - 1;
  for (int64_t i = begin; i < end; ++i) {
    lookup.prefetch_after(i);
    if (lookup.skips(lookup.ids[i])) continue;
    const T* row = lookup.row(lookup.ids[i]);
    const W scale = sign * lookup.clip(row);
    const Places here = Places{} + int32_t(i - begin);
    for_vectors<T>(0, width, [=](int64_t c, auto lanes) {
      Vec<W> x = load(row + c, lanes) * scale, old = load(best + c);
      Places wins = none | (~(x <= old) & (old == old));  // the first NaN wins, and stays
      store(best + c, wins ? x : old);
      store(place + c, (Vec<W>)(wins ? here : (Places)load(place + c)));
    });
    none = Places{};
  }
  none[0] ? fill_row(out, empty, width) : copy_row(out, best, width, sign);
  if (!argmax) return;
  for_vectors<T>(0, width, [=](int64_t c, auto lanes) {
    Places found = none | (Places)load(place + c);
    store_lanes(argmax + c, __builtin_convertvector(found, Vec<int32_t, kLanes<T>>), lanes);
  });
}

template <class T>
void take_one(const Lookup<T>& lookup, int64_t first, int64_t last, Wide<T> empty, T* out,
              int64_t stride) {
  auto position = [&](int64_t bag) {
    return lookup.mode == kEach ? bag : lookup.chosen(lookup.offsets[bag], lookup.offsets[bag + 1]);
  };
  for (int64_t bag = first; bag < last; ++bag) {
    int64_t i = position(bag), later = bag + kRowsAhead < last ? position(bag + kRowsAhead) : -1;
    if (later >= 0) prefetch_row(lookup.row(lookup.ids[later]), lookup.width);
    if (i < 0) {
      fill_row(out + bag * stride, empty, lookup.width);
    } else {
      const T* row = lookup.row(lookup.ids[i]);
      copy_row(out + bag * stride, row, lookup.width, lookup.clip(row));
    }
  }
}

void require_table(const CallArgs& args, size_t table) {
  if (!args.tables.at(table)) throw std::invalid_argument("a table is missing.");
}

void forward(const CallArgs& args, Array out_array, Array argmax_array, int threads) {
  with_float_type(out_array, [&]<class T>(T) {
    const CheckedCall<T> call = checked_call<T>(args, out_array.size(0), true);
    for (size_t table = 0; table < call.tables; ++table) require_table(args, table);
    const int64_t stride = call.width;
    T* out = out_array.data<T>("out", {call.bags, stride});
    int32_t* argmax = argmax_array.optional<int32_t>("argmax", {call.bags, stride});
    prefer_huge_pages(out, call.bags * stride * sizeof(T));
    const Buffers<Wide<T>> buffers(call.widest, Tasks::threads_for(call.work, threads));
    std::vector<int64_t> places{0};  // in `clipped`
    for (const Lookup<T>& each : call.lookups) {
      places.push_back(places.back() + (each.clips() ? each.count : 0));
    }
    const Scratch clipped(places.back() * sizeof(Wide<T>));
    std::atomic<bool> sound = true;  // one thread alone would take a tenth of the call to check
    for_each_range(call, threads, [&](int thread, const auto& lookup, int64_t first, int64_t last) {
      if (!lookup.has_sound_offsets(first, last)) return sound.store(false);
      T* to = out + lookup.column;
      if (lookup.mode <= kSqrtn) {
        Wide<T>* scales = clipped.as<Wide<T>>() + places[&lookup - call.lookups.data()];
        if (!sum_bags(lookup, first, last, scales, call.empty, to, stride)) sound = false;
        return;
      }
      if (!lookup.has_sound_ids(first, last)) return sound.store(false);
      if (!lookup.has_argmax()) return take_one(lookup, first, last, call.empty, to, stride);
      for (int64_t bag = first; bag < last; ++bag) {
        take_extreme(lookup, bag, call.empty, buffers.get(thread, 0), buffers.get(thread, 1),
                     to + bag * stride, argmax ? argmax + lookup.column + bag * stride : nullptr);
      }
    });
    if (sound) return;
    checked_call<T>(args, call.bags);
    throw std::invalid_argument("ids or offsets changed during a lookup.");
  });
}

void forward_one(Array table, Array ids, Array offsets, Array weights, int mode, int64_t padding,
                 Array out, Array argmax, Array whole, int threads) {
  const OneLookup one(table, ids, offsets, weights, mode, padding, out.size(0), whole);
  forward(one.args, out, argmax, threads);
}

// out[i] is the derivative of grad . (the sum of weights[i] * row i, over the divisor).
template <class T>
void weigh_bag(const Lookup<T>& lookup, int64_t bag, const T* grad, Wide<T>* out) {
  const int64_t begin = lookup.offsets[bag], end = lookup.offsets[bag + 1];
  double result = 0;
  for (int64_t i = begin; i < end; ++i) {
    lookup.prefetch_after(i);
    out[i] = 0;
    if (lookup.skips(lookup.ids[i])) continue;
    const T* row = lookup.row(lookup.ids[i]);
    out[i] = dot(row, grad, lookup.width) * lookup.clip(row);
    result += double(out[i]) * lookup.weights[i];
  }
  if (lookup.mode == kSum) return;
  const double divisor = lookup.divisor(begin, end), inverse = divisor == 0 ? 0 : 1 / divisor;
  for (int64_t i = begin; i < end; ++i) {
    if (lookup.skips(lookup.ids[i])) continue;
    double slope = lookup.mode == kMean ? 1 : lookup.weights[i] * inverse;  // of the divisor
    out[i] = (out[i] - result * inverse * slope) * inverse;
  }
}

void weight_gradients(const CallArgs& args, Array grad_array, const std::vector<Array>& arrays,
                      int threads) {
  with_float_type(grad_array, [&]<class T>(T) {
    const CheckedCall<T> call = checked_call<T>(args, grad_array.size(0));
    const T* grad = grad_array.data<T>("grad", {call.bags, call.width});
    std::vector<Wide<T>*> outs;
    for (const Lookup<T>& lookup : call.lookups) {
      outs.push_back(arrays.at(outs.size()).template optional<Wide<T>>("out", {lookup.count}));
      if (!outs.back()) continue;
      require_table(args, lookup.table);
      if (!lookup.weights || !lookup.offsets) throw std::invalid_argument("weights are missing.");
    }
    for_each_range(call, threads, [&](int, const auto& lookup, int64_t first, int64_t last) {
      Wide<T>* out = outs[&lookup - call.lookups.data()];
      for (int64_t bag = first; out && bag < last; ++bag) {
        weigh_bag(lookup, bag, grad + bag * call.width + lookup.column, out);
      }
    });
  });
}

// The gradient of `pool`, where each row is used once.
void pool_gradient(const CallArgs& args, Array grad_array, Array argmax_array, Array out_array,
                   int threads) {
  with_float_type(grad_array, [&]<class T>(T) {
    const CheckedCall<T> call = checked_call<T>(args, grad_array.size(0));
    if (call.lookups.size() != 1) throw std::invalid_argument("pool takes one lookup.");
    const int64_t width = call.width, count = call.lookups[0].count;
    const T* grad = grad_array.data<T>("grad", {call.bags, width});
    const int32_t* argmax = call.lookups[0].has_argmax()
                                ? argmax_array.data<int32_t>("argmax", {call.bags, width})
                                : nullptr;
    T* out = out_array.data<T>("out", {count, width});
    prefer_huge_pages(out, count * width * sizeof(T));
    for_each_range(call, threads, [&](int, const auto& lookup, int64_t first, int64_t last) {
      for (int64_t bag = first; bag < last; ++bag) {
        const T* from = grad + bag * width;
        lookup.for_each_share(bag, [&](int64_t i, bool used, Wide<T> scale) {
          T* to = out + i * width;
          if (!used) return fill_row(to, 0, width);
          if (!argmax) return copy_row(to, from, width, scale);
          copy_at_argmax(to, from, argmax + bag * width, i - lookup.start(bag), width);
        });
      }
    });
  });
}

}  // namespace

template <class T>
CheckedCall<T> checked_call(const CallArgs& args, int64_t bags, bool ends_only) {
  const auto& tables = args.tables;
  CheckedCall<T> call{{}, tables.size(), bags, 0, 0, 0, Wide<T>(args.empty), args.by_frequency};
  for (const auto& [table, ids, offsets, weights, mode, padding, max_norm] : args.lookups) {
    auto [rows, width] = args.shape(table);
    int64_t count = mode == kEach ? bags : ids ? ids.numel() : rows;
    if (ids && ids.numel() != count) throw std::invalid_argument("ids has the wrong size.");
    Lookup<T> lookup;
    lookup.table = table;
    lookup.values = tables.at(table).template optional<T>("the table", {rows, width});
    lookup.rows = rows;
    lookup.width = width;
    lookup.ids = Ids(ids);
    lookup.count = count;
    if (mode != kEach) lookup.offsets = offsets.template data<int64_t>("offsets", {bags + 1});
    lookup.weights = weights.template optional<Wide<T>>("weights", {count});
    lookup.mode = Mode(mode);
    lookup.padded = padding >= 0;
    lookup.padding = padding;
    lookup.max_norm = max_norm;
    if (lookup.clips()) tables[table].template data<T>("the table", {rows, width});
    call.add(lookup);

    if (ends_only && lookup.start(0) == 0 && lookup.start(bags) == count) continue;
    std::string name = args.op;
    if (args.lookups.size() > 1) name += ", lookup " + std::to_string(call.lookups.size() - 1);
    if (lookup.offsets) segments::check_offsets(name, lookup.offsets, bags, count);
    if (ids || mode == kEach) check_ids(name, lookup.ids, count, rows);
  }
  return call;
}

template CheckedCall<float> checked_call(const CallArgs&, int64_t, bool);
template CheckedCall<double> checked_call(const CallArgs&, int64_t, bool);
template CheckedCall<BFloat16> checked_call(const CallArgs&, int64_t, bool);
template CheckedCall<Half> checked_call(const CallArgs&, int64_t, bool);

void bind_lookup(nb::module_& m) {
  def_kernel(m, "lookup", forward);
  def_kernel(m, "lookup_one", forward_one);
  def_kernel(m, "weight_gradients", weight_gradients);
  def_kernel(m, "pool_gradient", pool_gradient);
}

}  // namespace padless
