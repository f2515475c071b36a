// A shard's index of one table: the row of each id, when it was last used, and whether it has
// changed since the last checkpoint. The rows themselves are tensors that Python owns.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <numeric>

#include "core/array.h"
#include "tables/id_map.h"

namespace padless {
namespace PADLESS_BUILD {  // nanobind knows a class by its name, and a process may load each build

// The rows last used in the same step form a cohort. Eviction takes the oldest cohort first, and
// within it the lowest hash. That order depends neither on the shards nor on the rows' places.
class IdIndex {
 public:
  int64_t size() const { return map_.size(); }
  void reserve(int64_t rows) { map_.reserve(rows); }

  // Writes the row of each id, or -1, and returns the number of those.
  int64_t find(Array id_array, Array row_array, int threads) const {
    const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
    int64_t* rows = row_array.data<int64_t>("rows", {n});
    std::atomic<int64_t> missing = 0;
    parallel_for(n, 4096, threads, [&](int64_t first, int64_t last) {
      map_.find(ids + first, last - first, rows + first);
      missing += std::count(rows + first, rows + last, -1);
    });
    return missing;
  }

  // Fills in each row that is -1, with a new one unless its id came earlier. Lists the new rows and
  // their ids at the start of `new_rows` and `new_ids`, and returns how many there are. Every row
  // is below the most ids that there have ever been.
  int64_t add(Array id_array, Array row_array, Array new_row_array, Array new_id_array,
              int64_t step) {
    const int64_t n = id_array.numel(), *ids = id_array.data<int64_t>("ids", {n});
    int64_t* rows = row_array.data<int64_t>("rows", {n});
    const int64_t most = std::count(rows, rows + n, -1);
    int64_t* new_rows = new_row_array.data<int64_t>("new_rows", {most});
    int64_t* new_ids = new_id_array.data<int64_t>("new_ids", {most});
    if (!most) return 0;
    map_.reserve(size() + most);
    // `new_rows` starts as the places of the missing ids, and is overwritten from behind.
    for (int64_t i = 0, count = 0; count < most; ++i) new_rows[count] = i, count += rows[i] == -1;
    const int32_t cohort = ordered_ ? cohort_for(step) : 0;
    int64_t count = 0;
    map_.for_each_hash(
        0, most, [=](int64_t k) { return ids[new_rows[k]]; },
        [&](int64_t k, uint64_t hash) {
          const int64_t i = new_rows[k];
          if ((rows[i] = map_.find(ids[i], hash)) >= 0) return;
          new_ids[count] = ids[i];
          new_rows[count++] = rows[i] = map_.insert(ids[i], hash);
          if (ordered_) join(rows[i], cohort);
        });
    if (ordered_) release_if_empty(cohort);
    return count;
  }

  // Marks rows as changed, and as used in `step`, or each in its own of `steps`. Skips those < 0.
  void touch(Array row_array, int64_t step, Array step_array) {
    const int64_t n = row_array.numel(), *rows = row_array.data<int64_t>("rows", {n});
    const int64_t* steps = step_array.optional<int64_t>("steps", {n});
    int32_t cohort = -1;
    for_each_row(rows, n, [&](int64_t i, Record& record) {
      record.changed = true;
      if (!ordered_) return;
      if (cohort < 0 || (steps && steps[i] != step))
        cohort = cohort_for(step = steps ? steps[i] : step);
      if (const int32_t old = record.cohort; old != cohort) join(rows[i], cohort), leave(old);
    });
  }

  void mark_all_changed() {
    for (int64_t row = 0; row < map_.end(); ++row) map_[row].changed = true;
  }

  // Starts to keep the order of use, as if every row had been used in `step`, or stops.
  void set_ordered(bool ordered, int64_t step) {
    if (std::exchange(ordered_, ordered) == ordered) return;
    cohorts_.clear(), free_cohorts_.clear(), by_step_.clear();
    const int32_t cohort = ordered && size() ? cohort_for(step) : -1;
    for (int64_t row = 0; cohort >= 0 && row < map_.end(); ++row) {
      if (map_[row].live) join(row, cohort);
    }
  }

  // Removes the distinct rows that are not < 0, and returns how many that is.
  int64_t remove(Array row_array) {
    const int64_t n = row_array.numel(), *rows = row_array.data<int64_t>("rows", {n});
    const int64_t before = size();
    for_each_row(rows, n, [&](int64_t i, Record& record) {
      erase(rows[i], mix(record.id));
      if (ordered_) leave(record.cohort);
    });
    return before - size();
  }

  // The step and the size of the oldest cohorts: enough of them to hold `rows`, or else all.
  std::vector<std::pair<int64_t, int64_t>> oldest(int64_t rows) const {
    std::vector<std::pair<int64_t, int64_t>> found;
    for (auto at = by_step_.begin(); at != by_step_.end() && rows > 0; ++at) {
      rows -= found.emplace_back(at->first, cohorts_[at->second].size).second;
    }
    return found;
  }

  // Removes every row last used in `step` or before, and returns how many that is.
  int64_t expire(int64_t step) {
    const int64_t before = size();
    while (!by_step_.empty() && by_step_.begin()->first <= step) evict_from_oldest(INT64_MAX);
    return before - size();
  }

  // Removes the `count` least recently used rows.
  void evict(int64_t count) {
    while (!by_step_.empty() && count > 0) count -= evict_from_oldest(count);
  }

  // Writes the id of each row and, if `steps` is given, the step of its last use.
  void describe(Array row_array, Array id_array, Array step_array) {
    const int64_t n = row_array.numel(), *rows = row_array.data<int64_t>("rows", {n});
    int64_t* ids = id_array.data<int64_t>("ids", {n});
    int64_t* steps = step_array.optional<int64_t>("steps", {n});
    require(ordered_ || !steps, "the order of use is not kept.");
    for_each_row(rows, n, [&](int64_t i, Record& record) {
      ids[i] = record.id;
      if (steps) steps[i] = cohorts_[record.cohort].step;
    });
  }

  int64_t end() const { return map_.end(); }

  // Writes whether each of the rows from `first` on has an id.
  void live(int64_t first, Array flag_array) const {
    const int64_t n = flag_array.numel();
    bool* flags = flag_array.data<bool>("flags", {n});
    require(first >= 0 && first + n <= map_.end(), "a row is out of range.");
    for (int64_t i = 0; i < n; ++i) flags[i] = map_[first + i].live;
  }

  // Lists the rows, or only the changed ones, by bucket: those of bucket b are at
  // order[starts[b], starts[b + 1]). `order` has room for every row.
  void sort_by_bucket(bool only_changed, Array order_array, Array start_array) const {
    int32_t* order = order_array.data<int32_t>("order", {size()});
    int64_t* starts = start_array.data<int64_t>("starts", {kBuckets + 1});
    auto for_each = [&](auto visit) {
      for (int64_t row = 0; row < map_.end(); ++row) {
        const Record& record = map_[row];
        if (record.live && (record.changed || !only_changed)) visit(row, bucket_of(record.id));
      }
    };
    std::fill_n(starts, kBuckets + 1, 0);
    for_each([&](int64_t, int64_t bucket) { ++starts[bucket + 1]; });
    std::exclusive_scan(starts, starts + kBuckets + 1, starts, int64_t{0});
    for_each([&](int64_t row, int64_t bucket) { order[starts[bucket + 1]++] = row; });
  }

  // The ids of the last checkpoint that have been removed since. Some may have returned.
  int64_t removed_count() const { return removed_.size(); }
  void removed(Array id_array) const {
    std::copy(removed_.begin(), removed_.end(), id_array.data<int64_t>("ids", {removed_count()}));
  }

  void mark_saved() {
    for (int64_t row = 0; row < map_.end(); ++row) {
      if (Record& record = map_[row]; record.changed) record.changed = false, record.saved = true;
    }
    removed_ = {};
  }

 private:
  // `rows` also lists some that have left, until those outnumber the rest. So using a row costs an
  // append, where a linked list would miss the cache on both its neighbours.
  struct Cohort {
    int64_t step = 0, size = 0;
    std::vector<int32_t> rows;
    bool sorted = false;  // by descending hash
  };

  template <class Visit>
  void for_each_row(const int64_t* rows, int64_t n, Visit visit) {
    const uint64_t end = map_.end();
    for (int64_t i = 0; i < n; ++i) {
      if (i + kRowsAhead < n && uint64_t(rows[i + kRowsAhead]) < end) {
        __builtin_prefetch(&map_[rows[i + kRowsAhead]]);
      }
      if (rows[i] < 0) continue;
      require(uint64_t(rows[i]) < end && map_[rows[i]].live, "a row has no id.");
      visit(i, map_[rows[i]]);
    }
  }

  int32_t cohort_for(int64_t step) {
    if (auto found = by_step_.find(step); found != by_step_.end()) return found->second;
    if (free_cohorts_.empty()) {
      require(cohorts_.size() < 1 << 29, "the rows were last used in too many different steps.");
      cohorts_.emplace_back();
      free_cohorts_.push_back(cohorts_.size() - 1);
    }
    const int32_t number = by_step_[step] = free_cohorts_.back();
    free_cohorts_.pop_back();
    cohorts_[number].step = step;
    return number;
  }

  void release_if_empty(int32_t number) {
    if (cohorts_[number].size) return;
    by_step_.erase(cohorts_[number].step);
    cohorts_[number] = {};
    free_cohorts_.push_back(number);
  }

  PADLESS_INLINE void join(int64_t row, int32_t number) {
    Cohort& cohort = cohorts_[number];
    cohort.rows.push_back(row);
    ++cohort.size, cohort.sorted = false;
    map_[row].cohort = number;
  }

  // For a row that is no longer in this cohort.
  PADLESS_INLINE void leave(int32_t number) {
    Cohort& cohort = cohorts_[number];
    if (2 * --cohort.size >= std::ssize(cohort.rows)) return;
    drop_departed(number);
    cohort.rows.shrink_to_fit();
    release_if_empty(number);
  }

  // A row that left and came back is listed twice, so that goes too.
  void drop_departed(int32_t number) {
    std::vector<int32_t>& rows = cohorts_[number].rows;
    const int64_t n = rows.size();
    if (n == cohorts_[number].size) return;
    int64_t kept = 0;
    for (int64_t i = 0; i < n; ++i) {
      if (i + kRowsAhead < n) __builtin_prefetch(&map_[rows[i + kRowsAhead]]);
      const Record& record = map_[rows[kept] = rows[i]];
      kept += record.live & (record.cohort == number);
    }
    rows.resize(kept);
    if (kept == cohorts_[number].size) return;
    std::sort(rows.begin(), rows.end());
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
    cohorts_[number].sorted = false;
  }

  // Removes up to `most` rows, and returns how many.
  int64_t evict_from_oldest(int64_t most) {
    const int32_t number = by_step_.begin()->second;
    Cohort& cohort = cohorts_[number];
    const int64_t count = std::min(most, cohort.size);
    if (!cohort.sorted) {
      drop_departed(number);
      if (count < cohort.size) move_lowest_to_end(cohort, count);
    }
    // The last `count` members are in the last `count` entries, or further if some have left.
    for (int64_t left = count; left > 0;) {
      const int64_t n = cohort.rows.size(), first = n - left;
      const int32_t* rows = cohort.rows.data();
      map_.for_each_hash(
          first, n, [&](int64_t i) { return map_[rows[i]].id; },
          [&](int64_t i, uint64_t hash) {
            if (i + kIdBlock < n) __builtin_prefetch(&map_[rows[i + kIdBlock]]);
            if (map_[rows[i]].live && map_[rows[i]].cohort == number) erase(rows[i], hash), --left;
          });
      cohort.rows.resize(first);
    }
    cohort.size -= count;
    release_if_empty(number);
    return count;
  }

  void move_lowest_to_end(Cohort& cohort, int64_t count) {
    std::vector<int32_t>& rows = cohort.rows;
    const int64_t n = rows.size();
    // A large cohort, as from an import, lasts many steps and is sorted once for all of them.
    if ((cohort.sorted = n > 8 * count)) {
      std::vector<std::pair<uint64_t, int32_t>> keyed(n);
      for (int64_t i = 0; i < n; ++i) keyed[i] = {mix(map_[rows[i]].id), rows[i]};
      std::sort(keyed.begin(), keyed.end(), std::greater());
      for (int64_t i = 0; i < n; ++i) rows[i] = keyed[i].second;
      return;
    }
    // Hashes are evenly spread, so a histogram finds the threshold with no unpredictable branch.
    std::vector<uint64_t> hashes(n), near;
    for (int64_t i = 0; i < n; ++i) hashes[i] = mix(map_[rows[i]].id);
    uint64_t low = UINT64_MAX, high = 0;
    for (uint64_t hash : hashes) low = std::min(low, hash), high = std::max(high, hash);
    const int shift = std::max(int(std::bit_width(high - low)) - 8, 0);
    int64_t sizes[256] = {}, rank = count;
    for (uint64_t hash : hashes) ++sizes[(hash - low) >> shift];
    uint64_t bin = 0;
    while (rank >= sizes[bin]) rank -= sizes[bin++];
    for (uint64_t hash : hashes) {
      if ((hash - low) >> shift == bin) near.push_back(hash);
    }
    std::nth_element(near.begin(), near.begin() + rank, near.end());
    std::vector<int32_t> parted(n);
    for (int64_t i = 0, stays = 0, goes = n - count; i < n; ++i) {
      const int64_t is_low = hashes[i] < near[rank];
      parted[stays + (-is_low & (goes - stays))] = rows[i];
      goes += is_low, stays += 1 - is_low;
    }
    rows = std::move(parted);
  }

  void erase(int64_t row, uint64_t hash) {
    if (map_[row].saved) removed_.push_back(int64_t{map_[row].id});
    map_.erase(row, hash);
  }

  IdMap map_;
  bool ordered_ = false;
  std::vector<Cohort> cohorts_;
  std::vector<int32_t> free_cohorts_;
  std::map<int64_t, int32_t> by_step_;
  std::vector<int64_t> removed_;
};

template <class Method>
void def_method(nb::class_<IdIndex>& type, const char* name, Method method, auto... arguments) {
  type.def(name, method, nb::call_guard<nb::gil_scoped_release>(), arguments...);
}

}  // namespace PADLESS_BUILD

void bind_id_routing(nb::module_& m);
void bind_id_rows(nb::module_& m);

void bind_id_index(nb::module_& m) {
  using PADLESS_BUILD::IdIndex;
  nb::set_leak_warnings(false);  // a cluster may well be alive when the interpreter exits
  nb::class_<IdIndex> type(m, "IdIndex");
  type.def(nb::init<>()).def("__len__", &IdIndex::size).def("end", &IdIndex::end);
  type.def("removed_count", &IdIndex::removed_count).def("oldest", &IdIndex::oldest);
  def_method(type, "reserve", &IdIndex::reserve);
  def_method(type, "find", &IdIndex::find);
  def_method(type, "add", &IdIndex::add);
  def_method(type, "touch", &IdIndex::touch, nb::arg(), nb::arg(), nb::arg().none());
  def_method(type, "mark_all_changed", &IdIndex::mark_all_changed);
  def_method(type, "set_ordered", &IdIndex::set_ordered);
  def_method(type, "remove", &IdIndex::remove);
  def_method(type, "expire", &IdIndex::expire);
  def_method(type, "evict", &IdIndex::evict);
  def_method(type, "describe", &IdIndex::describe, nb::arg(), nb::arg(), nb::arg().none());
  def_method(type, "live", &IdIndex::live);
  def_method(type, "sort_by_bucket", &IdIndex::sort_by_bucket);
  def_method(type, "removed", &IdIndex::removed);
  def_method(type, "mark_saved", &IdIndex::mark_saved);
  bind_id_routing(m);
  bind_id_rows(m);
}

}  // namespace padless
