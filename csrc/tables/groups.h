// Grouping the uses of each table's rows by id, and summing each distinct row's gradient once.
//
// Uses are sorted by id with a stable radix sort. So memory follows the number of ids, whatever the
// size of the table, rows are visited in order, and the thread count changes no bit of any sum.
#pragma once

#include <functional>

#include "tables/lookup.h"

namespace padless {

template <class W>
struct Use {
  uint64_t key;     // the id, less the group's lowest
  uint32_t source;  // the bag, above the bits that say which of the table's lookups it is in
  union {
    W scale;
    int32_t place;  // in the bag, for max and min
  };
};

// The uses of one table.
template <class T>
struct Group {
  std::vector<const Lookup<T>*> lookups;  // none, if the table's gradient is not wanted
  std::vector<int64_t> columns;
  int64_t count = 0, width = 0;
  int shift = 0;
  bool has_argmax = false;
  bool plain = true;  // whether every use is a bag's gradient times a scale
  int64_t lowest = 0;
  uint64_t top = 0;   // the largest key
  bool drops = true;  // whether `top` marks uses that get no gradient

  Use<Wide<T>>*uses = nullptr, *spare = nullptr;
  int64_t distinct = 0;
  const int64_t* ids = nullptr;      // [distinct], ascending
  const uint32_t* starts = nullptr;  // [distinct + 1], into `uses`
};

template <class T>
class Groups {
 public:
  using W = Wide<T>;

  // Takes the gradients, `stride` apart, of a table's distinct rows [first, first + n).
  using Sink =
      std::function<void(size_t table, int64_t first, int n, const W* sums, int64_t stride)>;

  // With `any_ids`, the call is one lookup whose ids are not bounded by a table.
  Groups(const CheckedCall<T>& call, const std::vector<bool>& wanted, int threads,
         bool any_ids = false);

  const Group<T>& operator[](size_t table) const { return groups_[table]; }

  // Gives `sink` every distinct row once, from several threads. `grad` and `argmax` are [B,
  // width].
  void sum(const Array& grad, const Array& argmax, int threads, const Sink& sink) const;

 private:
  const CheckedCall<T>& call_;
  std::vector<Group<T>> groups_;
  Scratch memory_;
};

}  // namespace padless
