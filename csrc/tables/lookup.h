// The lookup op's arguments, checked. padless/ops/tables/_call.py says what each one means.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <vector>

#include "core/array.h"
#include "core/rows.h"
#include "segments/offsets.h"

namespace padless {

enum Mode { kSum, kMean, kSqrtn, kMax, kMin, kFirst, kLast, kEach };

struct LookupArgs {
  size_t table;
  Array ids, offsets, weights;
  int mode;
  int64_t padding_idx;
  double max_norm;
  PADLESS_FIELDS(table, ids, offsets, weights, mode, padding_idx, max_norm)
};

struct CallArgs {
  std::string op;
  std::vector<Array> tables;
  std::vector<int64_t> rows, widths;
  std::vector<LookupArgs> lookups;
  double empty;
  bool by_frequency;
  PADLESS_FIELDS(op, tables, rows, widths, lookups, empty, by_frequency)

  std::pair<int64_t, int64_t> shape(size_t table) const {
    return {rows.at(table), widths.at(table)};
  }
};

struct Positions {
  int64_t operator[](int64_t i) const { return i; }
};

// int32 or int64 ids or, where Python passed None, the positions themselves.
class Ids {
 public:
  Ids() = default;
  explicit Ids(const int64_t* ids) : wide_(ids) {}
  explicit Ids(const Array& ids) {
    if (ids.holds<int32_t>()) {
      narrow_ = ids.data<int32_t>("ids", {ids.numel()});
    } else {
      wide_ = ids.optional<int64_t>("ids", {ids.numel()});
    }
  }

  PADLESS_INLINE int64_t operator[](int64_t i) const {
    return wide_ ? wide_[i] : narrow_ ? narrow_[i] : i;
  }

  // Calls body(ids) with something to index that needs no branch.
  template <class Body>
  PADLESS_INLINE void visit(Body body) const {
    wide_ ? body(wide_) : narrow_ ? body(narrow_) : body(Positions{});
  }

  // Whether the ids at [begin, end) are all in [0, rows).
  bool within(int64_t begin, int64_t end, int64_t rows) const {
    int64_t signs = 0;
    visit([&](auto ids) {
      for (int64_t i = begin; i < end; ++i) signs |= ids[i] | (rows - 1 - uint64_t(ids[i]));
    });
    return signs >= 0;
  }

 private:
  const int64_t* wide_ = nullptr;
  const int32_t* narrow_ = nullptr;
};

inline void check_ids(const std::string& op, const Ids& ids, int64_t count, int64_t rows) {
  if (ids.within(0, count, rows)) return;
  int64_t at = 0;
  while (at < count - 1 && ids.within(at, at + 1, rows)) ++at;
  throw std::out_of_range(op + ": id " + std::to_string(ids[at]) + " at position " +
                          std::to_string(at) + " is out of range for a table of " +
                          std::to_string(rows) + " rows.");
}

template <class T>
struct Lookup {
  using W = Wide<T>;

  size_t table = 0;
  const T* values = nullptr;  // the table, which the backward pass may lack
  int64_t rows = 0, width = 0;
  int64_t column = 0;  // where its result starts
  Ids ids;
  int64_t count = 0;
  const int64_t* offsets = nullptr;
  const W* weights = nullptr;
  Mode mode = kEach;
  bool padded = false;
  int64_t padding = -1;
  W max_norm = -1;

  int64_t start(int64_t bag) const { return offsets ? offsets[bag] : bag; }
  bool skips(int64_t id) const { return padded && id == padding; }
  bool clips() const { return max_norm >= 0; }
  bool has_argmax() const { return mode == kMax || mode == kMin; }
  const T* row(int64_t id) const { return values + id * width; }

  // Of the bags [first, last). Ask about the offsets first.
  bool has_sound_offsets(int64_t first, int64_t last) const {
    return !offsets || (segments::rising(offsets, first, last) && offsets[last] <= count);
  }
  bool has_sound_ids(int64_t first, int64_t last) const {
    return ids.within(start(first), start(last), rows);
  }

  // The row of a position a little after `i`. The cost of a lookup is these cache misses.
  PADLESS_INLINE void prefetch_after(int64_t i) const {
    if (i + kRowsAhead < count) prefetch_row(row(ids[i + kRowsAhead]), width);
  }

  // What max_norm multiplies a row by.
  W clip(const T* row) const {
    if (!clips()) return 1;
    W norm = std::sqrt(dot(row, row, width));
    return norm > max_norm ? max_norm / norm : 1;
  }

  // The position of the first or last id in [begin, end) that is not padding, or -1.
  int64_t chosen(int64_t begin, int64_t end) const {
    for (int64_t n = 0; n < end - begin; ++n) {
      int64_t i = mode == kLast ? end - 1 - n : begin + n;
      if (!skips(ids[i])) return i;
    }
    return -1;
  }

  // What the weighted sum of the bag [begin, end) is divided by. If that is 0, the result is zeros.
  PADLESS_INLINE W divisor(int64_t begin, int64_t end) const {
    if (mode != kMean && mode != kSqrtn) return 1;
    double total = end - begin;
    if (weights || padded) {
      total = 0;
      for (int64_t i = begin; i < end; ++i) {
        double weight = skips(ids[i]) ? 0 : weights ? weights[i] : 1;
        total += mode == kMean ? weight : weight * weight;
      }
    }
    return mode == kMean ? total : std::sqrt(total);
  }

  // Calls body(i, used, scale) for each position of a bag. A used row gets `scale` times the bag's
  // gradient, before max, min and max_norm have their say.
  template <class Body>
  PADLESS_INLINE void for_each_share(int64_t bag, Body body) const {
    int64_t begin = start(bag), end = start(bag + 1);
    if (mode == kFirst || mode == kLast) {
      int64_t only = chosen(begin, end);
      for (int64_t i = begin; i < end; ++i) body(i, i == only, W(1));
      return;
    }
    W total = divisor(begin, end), scale = total == 0 ? 0 : 1 / total;
    for (int64_t i = begin; i < end; ++i) {
      body(i, !skips(ids[i]), weights ? weights[i] * scale : scale);
    }
  }
};

template <class T>
struct CheckedCall {
  std::vector<Lookup<T>> lookups;
  size_t tables = 1;
  int64_t bags = 0, width = 0;  // of the result
  int64_t widest = 0, work = 0;
  Wide<T> empty = 0;
  bool by_frequency = false;

  void add(Lookup<T> lookup) {
    lookup.column = width;
    width += lookup.width;
    widest = std::max(widest, lookup.width);
    work += (lookup.count + bags) * row_cost(lookup.width);
    lookups.push_back(lookup);
  }
};

// Checks every id and offset, since a tensor can change in place at any time before this. With
// `ends_only` it checks just the first and last offsets, and the caller checks the rest.
template <class T>
CheckedCall<T> checked_call(const CallArgs& args, int64_t bags, bool ends_only = false);

// The part of a max's or min's gradient that goes to the row at `place` in the bag.
template <class T, class U>
PADLESS_INLINE void copy_at_argmax(T* to, const U* grad, const int32_t* argmax, int32_t place,
                                   int64_t width) {
  using Places = decltype(Vec<Wide<T>>{} < Vec<Wide<T>>{});
  for_vectors<T>(0, width, [=](int64_t c, auto lanes) {
    auto places =
        __builtin_convertvector(load_lanes<Vec<int32_t, kLanes<T>>>(argmax + c, lanes), Places);
    store(to + c, places == place ? load(grad + c, lanes) : Vec<Wide<T>>{}, lanes);
  });
}

// Calls body(thread, lookup, first, last) on ranges of bags that cover every lookup.
template <class T, class Body>
void for_each_range(const CheckedCall<T>& call, int threads, Body body) {
  Tasks tasks(call.work, threads);
  for (size_t l = 0; l < call.lookups.size(); ++l) {
    const Lookup<T>& lookup = call.lookups[l];
    tasks.add(l, call.bags, [&](int64_t bag) {
      return (std::clamp<int64_t>(lookup.start(bag), 0, lookup.count) + bag) *
             row_cost(lookup.width);
    });
  }
  tasks.run([&](int thread, size_t l, int64_t first, int64_t last) {
    body(thread, call.lookups[l], first, last);
  });
}

}  // namespace padless
