// Finding the distinct ids of a batch, and the shard of each.
#include <nanobind/stl/vector.h>

#include <numeric>

#include "core/array.h"
#include "core/rows.h"
#include "tables/id_hash.h"

namespace padless {
namespace {

constexpr int64_t kIdsPerPart = 8192, kSlotsPerId = 2;

// Numbers the distinct ids[places[i]] from 0 as they first occur, and returns how many there are.
// `keys` [n] gets each one, and `numbers` [n] the number of each place. `slots` is working memory.
int32_t number_ids(const int64_t* ids, const int32_t* places, int64_t n, int32_t* slots,
                   int64_t* keys, int32_t* numbers) {
  const uint64_t size = kSlotsPerId * n;
  std::fill_n(slots, size, -1);
  int32_t count = 0;
  for (int64_t first = 0; first < n; first += kIdBlock) {
    const int64_t block = std::min(kIdBlock, n - first);
    int64_t its_ids[kIdBlock];
    uint32_t homes[kIdBlock];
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

}  // namespace

void bind_id_routing(nb::module_& m) { def_kernel(m, "route_ids", route_ids); }

}  // namespace padless
