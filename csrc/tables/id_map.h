// A hash map from int64 ids to row numbers, which reuses the rows of ids that are removed.
#pragma once

#include <cstdlib>
#include <new>
#include <vector>

#include "core/rows.h"
#include "tables/id_hash.h"

namespace padless {

// What is kept for a row. It is one struct so that a lookup and its bookkeeping share a cache miss.
struct __attribute__((packed, aligned(4))) Record {
  int64_t id;
  uint32_t cohort : 29;  // see IdIndex
  uint32_t live : 1;
  uint32_t changed : 1;  // since the last checkpoint
  uint32_t saved : 1;    // whether that checkpoint has this id
};

// Ids are probed a cache line at a time. Each line counts the ids that overflowed it, as in Folly's
// F14, so a removal leaves no tombstone and a table under churn never needs rebuilding.
class IdMap {
 public:
  static constexpr int64_t kMaxRows = INT32_MAX;

  IdMap() { reserve(1); }
  ~IdMap() { std::free(records_); }
  IdMap(const IdMap&) = delete;
  IdMap& operator=(const IdMap&) = delete;

  int64_t size() const { return end_ - free_.size(); }
  int64_t end() const { return end_; }  // no row at or after this has ever been used
  Record& operator[](int64_t row) const { return records_[row]; }

  // Makes room for `rows` in all. If that fails, nothing has changed.
  void reserve(int64_t rows) {
    if (rows <= limit_) return;
    if (rows > kMaxRows) throw std::bad_alloc();
    const int64_t limit = std::min(std::max(rows, limit_ * 3 / 2), kMaxRows);
    // realloc moves the pages of a large block, and does not copy them.
    void* records = std::realloc(records_, limit * sizeof(Record));
    if (!records) throw std::bad_alloc();
    records_ = static_cast<Record*>(records);
    prefer_huge_pages(records_ + end_, (limit - end_) * sizeof(Record));
    const int64_t count = ceil_div(limit, kMeanLoad);
    std::vector<Line> lines;
    lines.reserve(count);
    prefer_huge_pages(lines.data(), count * sizeof(Line));
    lines.resize(count);
    lines_ = std::move(lines), limit_ = limit;
    row_mask_ = (uint64_t{1} << std::bit_width(uint64_t(limit))) - 1;
    for_each_hash(
        0, end_, [&](int64_t row) { return records_[row].id; },
        [&](int64_t row, uint64_t hash) {
          if (records_[row].live) link(hash, row);
        });
  }

  // Calls visit(i, hash of id_of(i)) for i in [first, last), having prefetched where to probe.
  template <class Id, class Visit>
  void for_each_hash(int64_t first, int64_t last, Id id_of, Visit visit) const {
    for (; first < last; first += kIdBlock) {
      const int64_t block = std::min(kIdBlock, last - first);
      uint64_t hashes[kIdBlock];
      for (int64_t i = 0; i < block; ++i) hashes[i] = mix(id_of(first + i));
      for (int64_t i = 0; i < block; ++i) __builtin_prefetch(&lines_[line_of(hashes[i])]);
      for (int64_t i = 0; i < block; ++i) visit(first + i, hashes[i]);
    }
  }

  // Writes the row of each of `n` ids, or -1.
  void find(const int64_t* ids, int64_t n, int64_t* rows) const {
    for (; n > 0; n -= kIdBlock, ids += kIdBlock, rows += kIdBlock) {
      // The first row with the same tag is nearly always the one. Prefetch it, and check it later.
      for_each_hash(
          0, std::min(kIdBlock, n), [=](int64_t i) { return ids[i]; },
          [&](int64_t i, uint64_t hash) {
            rows[i] = probe(hash, [](int64_t) { return true; });
            __builtin_prefetch(records_ + std::max<int64_t>(rows[i], 0));
          });
      for (int64_t i = 0; i < std::min(kIdBlock, n); ++i) {
        if (rows[i] >= 0 && records_[rows[i]].id != ids[i]) rows[i] = find(ids[i], mix(ids[i]));
      }
    }
  }

  int64_t find(int64_t id, uint64_t hash) const {
    return probe(hash, [=, this](int64_t row) { return records_[row].id == id; });
  }

  // Gives a row to an id that has none. There must be room.
  int64_t insert(int64_t id, uint64_t hash) {
    const int64_t row = free_.empty() ? end_++ : free_.back();
    if (!free_.empty()) free_.pop_back();
    if (free_.size() >= kRowsAhead) __builtin_prefetch(records_ + free_.end()[-kRowsAhead]);
    records_[row] = {id, 0, true, true, false};
    link(hash, row);
    return row;
  }

  void erase(int64_t row, uint64_t hash) {
    free_.push_back(row);
    records_[row].live = false;
    for (uint64_t at = line_of(hash);; at = next(at)) {
      Line& line = lines_[at];
      if (const uint32_t found = line.matches(~0u, tag(hash) | row)) {
        line.slots[std::countr_zero(found)] = 0;
        return;
      }
      --line.slots[kSlots];
    }
  }

 private:
  static constexpr int kSlots = 15, kMeanLoad = 12;

  // A slot is 0, or has its top bit set, a row in its low bits and some of the hash between.
  struct alignas(kCacheLine) Line {
    uint32_t slots[kSlots + 1] = {};  // the last counts the ids that overflowed

    // Bit i is set if slots[i] & mask == value.
    PADLESS_INLINE uint32_t matches(uint32_t mask, uint32_t value) const {
      static constexpr uint32_t kBits[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                           256, 512, 1024, 2048, 4096, 8192, 16384, 0};
      Words found{}, some, bits;
      PADLESS_UNROLL
      for (size_t i = 0; i <= kSlots; i += sizeof(Words) / 4) {
        std::memcpy(&some, slots + i, sizeof some);
        std::memcpy(&bits, kBits + i, sizeof bits);
        found |= (Words)((some & mask) == value) & bits;
      }
      return sum_lanes(found);
    }
  };

  uint64_t line_of(uint64_t hash) const { return home(hash, lines_.size()); }
  uint64_t next(uint64_t at) const { return at + 1 == lines_.size() ? 0 : at + 1; }
  uint32_t tag(uint64_t hash) const { return (hash >> 16 | 1u << 31) & ~row_mask_; }

  template <class Accept>
  PADLESS_INLINE int64_t probe(uint64_t hash, Accept accept) const {
    for (uint64_t at = line_of(hash), left = lines_.size(); left--; at = next(at)) {
      const Line& line = lines_[at];
      for (uint32_t found = line.matches(~row_mask_, tag(hash)); found; found &= found - 1) {
        const int64_t row = line.slots[std::countr_zero(found)] & row_mask_;
        if (accept(row)) return row;
      }
      if (!line.slots[kSlots]) break;
    }
    return -1;
  }

  void link(uint64_t hash, int64_t row) {
    for (uint64_t at = line_of(hash);; at = next(at)) {
      Line& line = lines_[at];
      if (const uint32_t empty = line.matches(~0u, 0)) {
        line.slots[std::countr_zero(empty)] = tag(hash) | row;
        return;
      }
      ++line.slots[kSlots];
    }
  }

  std::vector<Line> lines_;
  Record* records_ = nullptr;
  std::vector<int32_t> free_;
  int64_t end_ = 0, limit_ = 0;
  uint32_t row_mask_ = 0;
};

}  // namespace padless
