// Tables in which any int64 is an id: routing ids to shards, finding their rows, and reading those.
//
// An id's hash is used in three parts. Its top 16 bits are the bucket, which decides the shard; its
// low 32 bits are the place to probe; and those between tell most colliding ids apart.
// padless/distributed/_ids.py defines the hash and the initial rows in plain PyTorch.
#include <nanobind/stl/vector.h>

#include <numeric>

#include "core/array.h"
#include "core/rows.h"

namespace padless {
namespace {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr int kBucketBits = 16;
constexpr int64_t kBuckets = 1 << kBucketBits;
constexpr int64_t kIdsPerPart = 8192, kSlotsPerId = 2;  // when routing
constexpr int64_t kBlock = 64;                          // ids whose cache misses overlap

// The output function of SplitMix64 (Steele et al., 2014).
PADLESS_INLINE uint64_t mix(uint64_t x) {
  x += kGolden;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

PADLESS_INLINE int64_t bucket_of(int64_t id) { return mix(id) >> (64 - kBucketBits); }

PADLESS_INLINE uint64_t home(uint64_t hash, uint64_t slots) { return uint32_t(hash) * slots >> 32; }

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

// Writes int32 `order`, which sorts `ids` by bucket, and returns the size of each bucket.
std::vector<int64_t> sort_by_bucket(Array id_array, Array order_array) {
  const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
  int32_t* order = order_array.data<int32_t>("order", {n});
  require(n <= INT32_MAX, "a shard holds fewer than 2^31 rows of a table.");
  std::vector<int64_t> sizes(kBuckets), next(kBuckets);
  for (int64_t i = 0; i < n; ++i) ++sizes[bucket_of(ids[i])];
  std::exclusive_scan(sizes.begin(), sizes.end(), next.begin(), int64_t{0});
  for (int64_t i = 0; i < n; ++i) order[next[bucket_of(ids[i])]++] = i;
  return sizes;
}

// Numbers the distinct ids[places[i]] from 0 as they first occur, and returns how many there are.
// `keys` [n] gets each one, and `numbers` [n] the number of each place. `slots` is working memory.
int32_t number_ids(const int64_t* ids, const int32_t* places, int64_t n, int32_t* slots,
                   int64_t* keys, int32_t* numbers) {
  const uint64_t size = kSlotsPerId * n;
  std::fill_n(slots, size, -1);
  int32_t count = 0;
  for (int64_t first = 0; first < n; first += kBlock) {
    const int64_t block = std::min(kBlock, n - first);
    int64_t its_ids[kBlock];
    uint32_t homes[kBlock];
    for (int64_t i = 0; i < block; ++i) its_ids[i] = ids[places[first + i]];
    for (int64_t i = 0; i < block; ++i) homes[i] = home(mix(its_ids[i]), size);
    for (int64_t i = 0; i < block; ++i) __builtin_prefetch(slots + homes[i]);
    for (int64_t i = 0; i < block; ++i) {
      // Whether an id is new cannot be predicted, so an empty slot is made to match it.
      const int64_t id = keys[count] = its_ids[i];
      for (uint64_t at = homes[i];; at = at + 1 == size ? 0 : at + 1) {
        const int32_t empty = slots[at] >> 31, number = (slots[at] & ~empty) | (count & empty);
        if (keys[number] != id) continue;
        slots[at] = numbers[first + i] = number;
        count -= empty;
        break;
      }
    }
  }
  return count;
}

// Writes each of the N ids once to the start of `distinct` [N], grouped by shard, so that
// distinct[positions[i]] = ids[i]. Returns how many each shard has.
//
// The ids are first sorted into parts, ranges of buckets that each lie in one shard. A part's hash
// table then fits in the cache, and threads share nothing.
std::vector<int64_t> route_ids(Array id_array, int64_t shards, Array distinct_array,
                               Array position_array, int threads) {
  const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
  int64_t* distinct = distinct_array.data<int64_t>("distinct", {n});
  int32_t* positions = position_array.data<int32_t>("positions", {n});
  require(n <= INT32_MAX / kSlotsPerId, "one table takes fewer than 2^30 ids in a call.");
  require(shards >= 1 && shards <= kBuckets, "there must be 1 to 65536 shards.");
  const int64_t each = std::clamp<int64_t>(n / kIdsPerPart / shards, 1, kBuckets / shards);
  const int64_t parts = shards * each, stride = round_up(parts, kCacheLine);
  threads = std::clamp<int64_t>(n / kIdsPerPart, 1, threads);

  const Scratch memory(n * (sizeof(int64_t) + (2 + kSlotsPerId) * sizeof(int32_t)) + 8);
  int64_t* keys = memory.as<int64_t>();
  int32_t *places = reinterpret_cast<int32_t*>(keys + n), *numbers = places + n;
  int32_t* slots = numbers + n;
  std::vector<int32_t> next(threads * stride), starts(parts + 1), firsts(parts + 1);
  std::atomic<int64_t> taken = 0;
  Barrier barrier;
  parallel(threads, [&](int thread, int team) {
    // Until the end, `positions` holds the part of each id.
    const int64_t begin = n * thread / team, end = n * (thread + 1) / team, factor = parts;
    int32_t* mine = next.data() + thread * stride;
    for (int64_t i = begin; i < end; ++i) positions[i] = bucket_of(ids[i]) * factor >> kBucketBits;
    for (int64_t i = begin; i < end; ++i) ++mine[positions[i]];
    barrier.wait(team);
    for (int32_t part = 0, place = 0; thread == 0 && part < parts; starts[++part] = place) {
      for (int other = 0; other < team; ++other) {
        place += std::exchange(next[other * stride + part], place);
      }
    }
    barrier.wait(team);
    for (int64_t i = begin; i < end; ++i) places[mine[positions[i]]++] = i;
    barrier.wait(team);
    for (int64_t part; (part = taken++) < parts;) {
      const int64_t start = starts[part];
      firsts[part + 1] = number_ids(ids, places + start, starts[part + 1] - start,
                                    slots + kSlotsPerId * start, keys + start, numbers + start);
    }
    barrier.wait(team);
    if (thread == 0) std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
    barrier.wait(team);
    for (int64_t part = 0; part < parts; ++part) {
      const int32_t first = firsts[part], *last = places + starts[part + 1];
      if (part % team == thread) {
        std::copy_n(keys + starts[part], firsts[part + 1] - first, distinct + first);
      }
      const int32_t* place = std::lower_bound<const int32_t*>(places + starts[part], last, begin);
      for (; place < last && *place < end; ++place) {
        positions[*place] = first + numbers[place - places];
      }
    }
  });
  std::vector<int64_t> sizes(shards);
  for (int64_t s = 0; s < shards; ++s) sizes[s] = firsts[(s + 1) * each] - firsts[s * each];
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

  // Calls visit(i, hash, guess) for ids[first, last). The guess is the first row with the same tag,
  // or -1. Slots, and then the keys of the guesses, are prefetched for a block of ids at a time.
  template <class Visit>
  void for_each(const int64_t* ids, int64_t first, int64_t last, Visit visit) const {
    for (; first < last; first += kBlock) {
      const int64_t block = std::min(kBlock, last - first);
      uint64_t hashes[kBlock];
      int64_t guesses[kBlock];
      for (int64_t i = 0; i < block; ++i) hashes[i] = mix(ids[first + i]);
      for (int64_t i = 0; i < block; ++i) __builtin_prefetch(slots_ + home(hashes[i], size_));
      for (int64_t i = 0; i < block; ++i) {
        guesses[i] = row(probe(hashes[i], [](int64_t) { return true; }));
        __builtin_prefetch(keys_ + std::max<int64_t>(guesses[i], 0));
      }
      for (int64_t i = 0; i < block; ++i) visit(first + i, hashes[i], guesses[i]);
    }
  }

  int64_t find(int64_t id, uint64_t hash, int64_t guess) const {
    return guess < 0 || keys_[guess] == id ? guess : row(slot_for(id, hash));
  }

  // The slot that holds `id`, or the empty one where it belongs.
  uint32_t& slot_for(int64_t id, uint64_t hash) const {
    return probe(hash, [=, this](int64_t row) { return keys_[row] == id; });
  }

  // -1 for an empty slot.
  int64_t row(uint32_t slot) const { return int64_t(slot & row_mask_) - 1; }

  void add(uint32_t& slot, int64_t id, uint64_t hash, int64_t row) const {
    keys_[row] = id;
    slot = tag(hash) | (row + 1);
  }

 private:
  template <class Accept>
  PADLESS_INLINE uint32_t& probe(uint64_t hash, Accept accept) const {
    for (uint64_t at = home(hash, size_);; at = at + 1 == size_ ? 0 : at + 1) {
      uint32_t& slot = slots_[at];
      if (!slot || ((slot & ~row_mask_) == tag(hash) && accept(row(slot)))) return slot;
    }
  }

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
    index.for_each(ids, first, last, [&](int64_t i, uint64_t hash, int64_t guess) {
      rows[i] = index.find(ids[i], hash, guess);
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
  index.for_each(ids, 0, n, [&](int64_t i, uint64_t hash, int64_t) {
    if (rows && rows[i] != -1) return;
    uint32_t& slot = index.slot_for(ids[i], hash);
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
