// Tables in which any int64 is an id: routing ids to shards, finding their rows, and reading those.
//
// An id's hash is used in three parts. Its top 16 bits are the bucket, which decides the shard; its
// low 32 bits are the place to probe; and those between tell most colliding ids apart.
// padless/distributed/_ids.py defines the hash and the initial rows in plain PyTorch.
#include <nanobind/stl/vector.h>

#include "array.h"
#include "rows.h"

namespace padless {
namespace {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr int kBucketBits = 16;
constexpr int64_t kBlock = 64;  // ids whose cache misses overlap

// The output function of SplitMix64 (Steele et al., 2014).
PADLESS_INLINE uint64_t mix(uint64_t x) {
  x += kGolden;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Which of `parts` equal ranges of the buckets an id falls in.
PADLESS_INLINE int64_t part_of(int64_t id, int64_t parts) {
  return (mix(id) >> (64 - kBucketBits)) * parts >> kBucketBits;
}

PADLESS_INLINE uint64_t home(uint64_t hash, uint64_t slots) { return uint32_t(hash) * slots >> 32; }

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

// Calls put(i, place) to sort n ids by part, stably, and returns the size of each part.
template <class Put>
std::vector<int64_t> sort_by_part(const int64_t* ids, int64_t n, int64_t parts, Put put) {
  require(parts >= 1 && parts <= 1 << kBucketBits, "there must be 1 to 65536 parts.");
  std::vector<int64_t> sizes(parts), next(parts);
  for (int64_t i = 0; i < n; ++i) ++sizes[part_of(ids[i], parts)];
  for (int64_t part = 1; part < parts; ++part) next[part] = next[part - 1] + sizes[part - 1];
  for (int64_t i = 0; i < n; ++i) put(i, next[part_of(ids[i], parts)]++);
  return sizes;
}

// Writes int32 `order`, which sorts `ids` by bucket, and returns the size of each bucket.
std::vector<int64_t> sort_by_bucket(Array id_array, Array order_array) {
  const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
  int32_t* order = order_array.data<int32_t>("order", {n});
  require(n <= INT32_MAX, "a shard holds fewer than 2^31 rows of a table.");
  return sort_by_part(ids, n, 1 << kBucketBits, [=](int64_t i, int64_t at) { order[at] = i; });
}

// Writes each of the N ids once to the start of `distinct` [N], grouped by shard, so that
// distinct[positions[i]] = ids[i]. Returns how many each shard has.
std::vector<int64_t> route_ids(Array id_array, int64_t shards, Array distinct_array,
                               Array position_array) {
  const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
  int64_t* distinct = distinct_array.data<int64_t>("distinct", {n});
  int32_t* positions = position_array.data<int32_t>("positions", {n});
  require(n <= INT32_MAX / 2, "one table takes fewer than 2^30 ids in a call.");
  const uint64_t size = 2 * n + 1;
  const Scratch slot_memory(size * sizeof(int32_t)), key_memory(shards > 1 ? n * 8 + 8 : 8);
  int32_t* slots = slot_memory.as<int32_t>();
  int64_t* keys = shards > 1 ? key_memory.as<int64_t>() : distinct;
  std::fill_n(slots, size, INT32_MAX);

  int32_t count = 0;
  for (int64_t first = 0; first < n; first += kBlock) {
    const int64_t block = std::min(kBlock, n - first);
    uint32_t homes[kBlock];
    for (int64_t i = 0; i < block; ++i) homes[i] = home(mix(ids[first + i]), size);
    for (int64_t i = 0; i < block; ++i) __builtin_prefetch(slots + homes[i]);
    for (int64_t i = 0; i < block; ++i) {
      // Whether an id is new cannot be predicted, so an empty slot is made to match it.
      const int64_t id = keys[count] = ids[first + i];
      uint64_t at = homes[i];
      int32_t position;
      while (keys[position = std::min(slots[at], count)] != id) at = at + 1 == size ? 0 : at + 1;
      slots[at] = positions[first + i] = position;
      count += position == count;
    }
  }
  if (shards == 1) return {count};
  int32_t* moved = slots;
  auto sizes = sort_by_part(keys, count, shards, [=](int64_t i, int64_t at) {
    distinct[at] = keys[i];
    moved[i] = at;
  });
  for (int64_t i = 0; i < n; ++i) positions[i] = moved[positions[i]];
  return sizes;
}

// Open addressing over `keys`, the id of each row. A slot is 0, or holds a row plus one in its low
// bits and some of the hash in the rest, so that a probe seldom reads the wrong key.
class Index {
 public:
  Index(const Array& slots, const Array& keys)
      : size_(slots.numel()),
        slots_(reinterpret_cast<uint32_t*>(slots.data<int32_t>("slots", {slots.numel()}))),
        keys_(keys.data<int64_t>("keys", {keys.numel()})),
        row_mask_((uint64_t{1} << std::bit_width(size_)) - 1) {
    require(uint64_t(keys.numel()) < size_ && size_ <= UINT32_MAX, "the index is full.");
  }

  // Calls visit(i, hash) for ids[first, last), once each one's slot and key are on their way.
  template <class Visit>
  void for_each(const int64_t* ids, int64_t first, int64_t last, Visit visit) const {
    for (; first < last; first += kBlock) {
      const int64_t block = std::min(kBlock, last - first);
      uint64_t hashes[kBlock];
      for (int64_t i = 0; i < block; ++i) hashes[i] = mix(ids[first + i]);
      for (int64_t i = 0; i < block; ++i) __builtin_prefetch(slots_ + home(hashes[i], size_));
      for (int64_t i = 0; i < block; ++i) {
        __builtin_prefetch(keys_ + (slots_[home(hashes[i], size_)] & row_mask_) - 1);
      }
      for (int64_t i = 0; i < block; ++i) visit(first + i, hashes[i]);
    }
  }

  // The slot that holds `id`, or the empty one where it belongs.
  PADLESS_INLINE uint32_t& probe(int64_t id, uint64_t hash) const {
    for (uint64_t at = home(hash, size_);; at = at + 1 == size_ ? 0 : at + 1) {
      uint32_t& slot = slots_[at];
      if (!slot || ((slot & ~row_mask_) == tag(hash) && keys_[row(slot)] == id)) return slot;
    }
  }

  // -1 for an empty slot.
  int64_t row(uint32_t slot) const { return int64_t(slot & row_mask_) - 1; }

  void add(uint32_t& slot, int64_t id, uint64_t hash, int64_t row) const {
    keys_[row] = id;
    slot = tag(hash) | (row + 1);
  }

 private:
  uint32_t tag(uint64_t hash) const { return hash >> 16 & ~row_mask_; }

  uint64_t size_;
  uint32_t* slots_;
  int64_t* keys_;
  uint32_t row_mask_;
};

// Writes the row of each id, or -1, and returns the number of those.
int64_t find_rows(Array slots, Array keys, Array id_array, Array row_array, int threads) {
  const Index index(slots, keys);
  const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
  int64_t* rows = row_array.data<int64_t>("rows", {n});
  std::atomic<int64_t> missing = 0;
  parallel_for(n, 4096, threads, [&](int64_t first, int64_t last) {
    index.for_each(ids, first, last, [&](int64_t i, uint64_t hash) {
      rows[i] = index.row(index.probe(ids[i], hash));
    });
    missing += std::count(rows + first, rows + last, -1);
  });
  return missing;
}

// Gives each id that has none the next row after the `count` in use, and returns the new count.
// With `rows`, it visits only the ids whose row is -1 there, and fills those in.
int64_t add_rows(Array slots, Array keys, int64_t count, Array id_array, Array row_array) {
  const Index index(slots, keys);
  const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
  int64_t* rows = row_array.optional<int64_t>("rows", {n});
  const int64_t most = rows ? std::count(rows, rows + n, -1) : n;
  require(count >= 0 && count + most <= keys.numel(), "the index has no room for these ids.");
  index.for_each(ids, 0, n, [&](int64_t i, uint64_t hash) {
    if (rows && rows[i] != -1) return;
    uint32_t& slot = index.probe(ids[i], hash);
    if (!slot) index.add(slot, ids[i], hash, count++);
    if (rows) rows[i] = index.row(slot);
  });
  return count;
}

// Each element is the sum of four random 16-bit numbers, centred and scaled. That is near to normal
// and, being rounded only once, the same on every machine.
template <class T>
void initial_row(T* out, int64_t width, int64_t id, uint64_t seed, Wide<T> scale) {
  const uint64_t key = mix(mix(id) ^ seed);
  for (int64_t first = 0; first < width; first += kBlock) {
    const int64_t block = std::min(kBlock, width - first);
    Wide<T> sums[kBlock];
    for (int64_t c = 0; c < block; ++c) {
      const uint64_t bits = mix(key + (first + c) * kGolden);
      const uint64_t pairs = (bits & 0xffff0000ffff) + (bits >> 16 & 0xffff0000ffff);
      sums[c] = int32_t(pairs + (pairs >> 32)) - 2 * 0xffff;
    }
    copy_row(out + first, sums, block, scale);
  }
}

// out[i] = table[rows[i]], or the initial row of ids[i] where rows[i] is -1 or `rows` is None.
void read_rows(Array table_array, Array row_array, Array id_array, uint64_t seed, double scale,
               Array out_array, int threads) {
  with_float_type(out_array, [&]<class T>(T) {
    const int64_t n = id_array.numel(), width = out_array.size(1), height = table_array.size(0);
    const T* table = table_array.data<T>("the table", {height, width});
    const int64_t* ids = id_array.data<int64_t>("ids", {n});
    const int64_t* rows = row_array.optional<int64_t>("rows", {n});
    T* out = out_array.data<T>("out", {n, width});
    auto stored = [=](int64_t i) { return rows && uint64_t(rows[i]) < uint64_t(height); };
    parallel_for(n, 1 + 65536 / row_cost(width), threads, [=](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        if (i + kRowsAhead < last && stored(i + kRowsAhead)) {
          prefetch_row(table + rows[i + kRowsAhead] * width, width);
        }
        if (stored(i)) {
          copy_row(out + i * width, table + rows[i] * width, width);
        } else {
          initial_row(out + i * width, width, ids[i], seed, scale);
        }
      }
    });
  });
}

}  // namespace

void bind_id_index(nb::module_& m) {
  def_kernel(m, "sort_by_bucket", sort_by_bucket);
  def_kernel(m, "route_ids", route_ids);
  def_kernel(m, "find_rows", find_rows);
  def_kernel(m, "add_rows", add_rows);
  def_kernel(m, "read_rows", read_rows);
}

}  // namespace padless
