// One query's best ids so far, and the ids that it must pass over.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <limits>

namespace padless::linear_topk {

// A score and an id, in one number that is larger for the better of two: NaN, then the higher
// score, then the lower id. No key is 0.
using Key = uint64_t;

inline Key make_key(float score, uint32_t id) {
  const uint32_t bits = std::bit_cast<uint32_t>(score + 0.f);  // the sum turns -0 into 0
  const uint32_t ordered = bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000);
  return Key(score == score ? ordered : 0xffffffff) << 32 | ~id;
}

inline float score_of(Key key) {
  const uint32_t ordered = key >> 32;
  return std::bit_cast<float>(ordered >> 31 ? ordered ^ 0x80000000 : ~ordered);
}

inline int64_t id_of(Key key) { return ~uint32_t(key); }

// Moves the k largest of n distinct keys to the front, with the least of them last.
//
// This is quickselect with a partition that has no branch to mispredict, and so is several times as
// fast as the standard library's, which takes over if the pivots keep being poor.
inline void select_largest(Key* keys, int64_t n, int64_t k) {
  Key *low = keys, *high = keys + n, *const wanted = keys + k - 1;
  for (int tries = 2 * std::bit_width(uint64_t(n)); high - low > 1; --tries) {
    if (tries == 0) return std::nth_element(low, wanted, high, std::greater<>());
    Key *const middle = low + (high - low - 1) / 2, *const last = high - 1;
    const Key a = *low, b = *middle, c = *last;
    const Key pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    *(pivot == a ? low : pivot == b ? middle : last) = c;
    Key* larger_end = low;
    for (Key* at = low; at < last; ++at) {
      const Key key = *at;
      *at = *larger_end, *larger_end = key;
      larger_end += key > pivot;
    }
    *last = *larger_end, *larger_end = pivot;
    if (larger_end == wanted) return;
    larger_end < wanted ? low = larger_end + 1 : high = larger_end;
  }
}

// A set of ids with open addressing, in memory that the caller owns.
class IdSet {
 public:
  // Sets of `ids` ids in all, `sets` of them, take this many slots.
  static int64_t slots_for(int64_t ids, int64_t sets) { return 4 * ids + sets; }

  IdSet() = default;
  IdSet(uint32_t* slots, int64_t size) : slots_(slots), size_(size) {}

  void assign(const int64_t* ids, int64_t count) const {
    std::fill_n(slots_, size_, kEmpty);
    for (int64_t i = 0; i < count; ++i) *find(ids[i]) = ids[i];
  }

  bool contains(uint32_t id) const { return size_ && *find(id) == id; }

 private:
  static constexpr uint32_t kEmpty = 0xffffffff;

  uint32_t* find(uint32_t id) const {
    uint64_t at = (unsigned __int128)(id * 0x9e3779b97f4a7c15) * size_ >> 64;
    while (slots_[at] != kEmpty && slots_[at] != id) at = at + 1 == size_ ? 0 : at + 1;
    return slots_ + at;
  }

  uint32_t* slots_ = nullptr;
  uint64_t size_ = 0;
};

// Candidates pile up until their buffer is full, and are then cut back to the best k. Unlike a
// heap, that costs the same for each candidate whatever k is, and however the scores are ordered.
struct Selection {
  // The buffer for the best k of `ids` ids. One that can hold them all never fills.
  static int64_t capacity_for(int64_t k, int64_t ids) {
    return std::min(k + std::max<int64_t>(k, 8), ids + 1);
  }

  Key* keys;
  int64_t size = 0;
  Key least = 0;  // of the best k, when they were last cut back
  IdSet excluded;

  // Returns whether `least` has risen.
  bool offer(float score, uint32_t id, int64_t k, int64_t capacity) {
    const Key key = make_key(score, id);
    keys[size] = key;
    size += (key > least) & !excluded.contains(id);
    if (size < capacity) return false;
    cut_back(k);
    return true;
  }

  void cut_back(int64_t k) {
    if (size <= k) return;
    select_largest(keys, size, k);
    size = k, least = keys[k - 1];
  }
};

}  // namespace padless::linear_topk
