#include "tables/groups.h"

#include "tables/row_sums.h"

namespace padless {
namespace {

constexpr int kDigitBits = 11;  // as many places to write to as the caches can follow
constexpr int64_t kUsesPerThread = 4096;
constexpr int64_t kStaged = 1024;  // elements of gradient summed before they are handed on
using Counts = std::array<uint32_t, 1 << kDigitBits>;

template <class T>
std::vector<Group<T>> make_groups(const CheckedCall<T>& call, const std::vector<bool>& wanted,
                                  bool any_ids) {
  std::vector<Group<T>> groups(call.tables);
  for (const Lookup<T>& lookup : call.lookups) {
    if (!wanted.at(lookup.table)) continue;
    Group<T>& group = groups[lookup.table];
    group.shift = std::bit_width(group.lookups.size());
    group.lookups.push_back(&lookup);
    group.columns.push_back(lookup.column);
    group.count += lookup.count;
    group.width = lookup.width;
    group.top = lookup.rows;
    group.has_argmax |= lookup.has_argmax();
    group.plain &= !lookup.has_argmax() && !lookup.clips();
    if (std::max(group.count, call.bags << group.shift) > UINT32_MAX) {
      throw std::invalid_argument("one table takes fewer than 2^32 ids and bags in a call.");
    }
    if (!any_ids || lookup.count == 0) continue;
    int64_t lowest = lookup.ids[0], highest = lowest;
    for (int64_t i = 0; i < lookup.count; ++i) {
      lowest = std::min(lowest, lookup.ids[i]);
      highest = std::max(highest, lookup.ids[i]);
    }
    group.lowest = lowest;
    group.top = uint64_t(highest) - lowest;
    group.drops = false;
  }
  return groups;
}

template <class T>
int64_t count_uses(const std::vector<Group<T>>& groups) {
  int64_t count = 0;
  for (const Group<T>& group : groups) count += group.count;
  return count;
}

template <class T, class W = Wide<T>>
void list_uses(const Group<T>& group, int64_t bags, int thread, int team) {
  Use<W>* uses = group.uses;
  const uint64_t lowest = group.lowest, top = group.top;
  const int64_t first = bags * thread / team, last = bags * (thread + 1) / team;
  for (uint32_t l = 0; l < group.lookups.size(); uses += group.lookups[l++]->count) {
    const Lookup<T> lookup = *group.lookups[l];
    for (int64_t bag = first; bag < last; ++bag) {
      const uint32_t source = bag << group.shift | l;
      lookup.for_each_share(bag, [&](int64_t i, bool used, W scale) {
        uses[i] = {used ? lookup.ids[i] - lowest : top, source, {scale}};
        if (lookup.has_argmax()) uses[i].place = i - lookup.start(bag);
      });
    }
  }
}

// `spare` has room for the distinct ids and their starts.
template <class T, class W>
void find_starts(Group<T>& group, Use<W>* sorted, Use<W>* spare) {
  auto* __restrict ids = reinterpret_cast<int64_t*>(spare);
  auto* __restrict starts = reinterpret_cast<uint32_t*>(ids + group.count);
  auto kept = [&](const Use<W>& use) { return !group.drops || use.key != group.top; };
  const int64_t count = std::partition_point(sorted, sorted + group.count, kept) - sorted;
  int64_t distinct = 0;
  uint64_t previous = count ? ~sorted[0].key : 0;
  for (int64_t i = 0, lowest = group.lowest; i < count; previous = sorted[i++].key) {
    starts[distinct] = i;
    ids[distinct] = sorted[i].key + lowest;
    distinct += sorted[i].key != previous;
  }
  starts[distinct] = count;
  group.uses = sorted;
  group.ids = ids;
  group.starts = starts;
  group.distinct = distinct;
}

// Every thread of the team calls this, and has one element of `counts` to itself.
template <class T, class W = Wide<T>>
__attribute__((noinline)) void sort(Group<T>& group, int64_t bags, int thread, int team,
                                    Counts* counts, Barrier& barrier) {
  Use<W>*from = group.uses, *to = group.spare;
  list_uses(group, bags, thread, team);
  barrier.wait(team);
  const int64_t begin = group.count * thread / team, end = group.count * (thread + 1) / team;
  const int bits = std::bit_width(group.top);
  const int passes =
      ceil_div(bits, std::clamp<int>(std::bit_width(uint64_t(group.count)), 4, kDigitBits));
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    const int digit_bits = ceil_div(bits, passes), low = pass * digit_bits;
    const uint32_t digits = 1u << digit_bits;
    auto digit = [=](const Use<W>& use) { return use.key >> low & (digits - 1); };
    Counts next;
    std::fill_n(next.begin(), digits, 0);
    for (int64_t i = begin; i < end; ++i) ++next[digit(from[i])];
    std::copy_n(next.begin(), digits, counts[thread].begin());
    barrier.wait(team);
    for (uint32_t d = 0, position = 0; d < digits; ++d) {
      for (int other = 0; other < team; position += counts[other++][d]) {
        if (other == thread) next[d] = position;
      }
    }
    for (int64_t i = begin; i < end; ++i) to[next[digit(from[i])]++] = from[i];
    barrier.wait(team);
  }
  if (thread == 0) find_starts(group, from, to);
}

// The Job, for sum_rows, of a plain group's gradients.
template <class T>
struct GradientSums {
  using W = Wide<T>;
  static constexpr Tiles kTiles = std::is_same_v<T, float> ? Tiles::kShort : Tiles::kFew;
  static constexpr bool plain = true;

  const Use<W>* uses;
  const uint32_t* starts;
  const int64_t* columns;
  int shift;
  const T* values;
  int64_t count, grad_stride;
  W* out;
  int64_t first, stride;

  int64_t start(int64_t r) const { return starts[r]; }
  bool skips(int64_t) const { return false; }
  W scale(int64_t i) const { return uses[i].scale; }

  int64_t offset(int64_t i) const {
    const uint32_t source = uses[i].source;
    return (source >> shift) * grad_stride + columns[source & ((1u << shift) - 1)];
  }

  W* result(int64_t r) const { return out + (r - first) * stride; }
  std::identity finish(int64_t, int64_t) const { return {}; }
};

// A row's gradient, where max, min or max_norm reshape each term.
template <class T, class W>
void sum_shaped(const Group<T>& group, int64_t r, const T* grad, const int32_t* argmax,
                int64_t stride, W* sum, W* term) {
  const int64_t width = group.width;
  fill_row(sum, 0, width);
  for (int64_t u = group.starts[r]; u < group.starts[r + 1]; ++u) {
    const Use<W>& use = group.uses[u];
    const Lookup<T>& lookup = *group.lookups[use.source & ((1u << group.shift) - 1)];
    const int64_t at = (use.source >> group.shift) * stride + lookup.column;
    if (lookup.has_argmax()) {
      copy_at_argmax(term, grad + at, argmax + at, use.place, width);
    } else {
      copy_row(term, grad + at, width, use.scale);
    }
    const T* row = lookup.clips() ? lookup.row(use.key) : nullptr;
    if (const W clip = lookup.clip(row); clip < 1) {
      const W along = dot(row, term, width) / dot(row, row, width);  // this part changes nothing
      for_vectors<T>(0, width, [=](int64_t c, auto lanes) {
        store(term + c, (load(term + c) - load(row + c, lanes) * along) * clip);
      });
    }
    add_row(sum, term, width);
  }
}

}  // namespace

template <class T>
Groups<T>::Groups(const CheckedCall<T>& call, const std::vector<bool>& wanted, int threads,
                  bool any_ids)
    : call_(call),
      groups_(make_groups(call, wanted, any_ids)),
      memory_(2 * (count_uses(groups_) + groups_.size()) * sizeof(Use<W>)) {
  Use<W>* next = memory_.as<Use<W>>();
  for (Group<T>& group : groups_) {
    group.uses = next;
    group.spare = next + group.count + 1;
    next += 2 * (group.count + 1);
  }
  // A table with many of the ids is sorted by all threads, and each of the rest by one.
  const int64_t total = count_uses(groups_);
  threads = std::clamp<int64_t>(total / kUsesPerThread, 1, threads);
  const int64_t many = std::max(total / (2 * threads), 2 * kUsesPerThread);
  Scratch memory(threads * sizeof(Counts));
  Counts* counts = memory.as<Counts>();
  Barrier barrier;
  std::atomic<size_t> taken = 0;
  parallel(threads, [&](int thread, int team) {
    for (Group<T>& group : groups_) {
      if (group.count >= many) sort(group, call.bags, thread, team, counts, barrier);
    }
    for (size_t t; (t = taken++) < groups_.size();) {
      if (groups_[t].count < many) sort(groups_[t], call.bags, 0, 1, counts + thread, barrier);
    }
  });
}

template <class T>
void Groups<T>::sum(const Array& grad_array, const Array& argmax_array, int threads,
                    const Sink& sink) const {
  const int64_t bags = call_.bags, stride = call_.width;
  const T* grad = grad_array.data<T>("grad", {bags, stride});
  const int32_t* argmax = nullptr;
  auto cost_before = [](const Group<T>& group, int64_t r) {
    return (group.starts[r] + 4 * r) * row_cost(group.width);  // a distinct row is a cache miss
  };
  int64_t work = 0;
  for (const Group<T>& group : groups_) {
    if (group.has_argmax) argmax = argmax_array.data<int32_t>("argmax", {bags, stride});
    work += cost_before(group, group.distinct);
  }
  Tasks tasks(work, threads);
  for (size_t t = 0; t < groups_.size(); ++t) {
    tasks.add(t, groups_[t].distinct, [&](int64_t r) { return cost_before(groups_[t], r); });
  }
  const Buffers<W> buffers(std::max(call_.widest, kStaged), Tasks::threads_for(work, threads));
  tasks.run([&](int thread, size_t t, int64_t first, int64_t last) {
    const Group<T>& group = groups_[t];
    const int64_t gap = round_up(std::max<int64_t>(group.width, 1), kLanes<T>);
    W* sums = buffers.get(thread, 0);
    for (int64_t n; first < last; first += n) {
      n = std::clamp<int64_t>(kStaged / gap, 1, last - first);
      if (group.plain) {
        const GradientSums<T> job{group.uses,  group.starts, group.columns.data(),
                                  group.shift, grad,         group.starts[group.distinct],
                                  stride,      sums,         first,
                                  gap};
        sum_rows<T>(job, first, first + n, group.width);
      }
      for (int64_t r = first; r < first + n && (!group.plain || call_.by_frequency); ++r) {
        W* sum = sums + (r - first) * gap;
        if (!group.plain) sum_shaped(group, r, grad, argmax, stride, sum, buffers.get(thread, 1));
        const W uses = call_.by_frequency ? group.starts[r + 1] - group.starts[r] : 1;
        for_vectors<T>(0, group.width,
                       [=](int64_t c, auto lanes) { store(sum + c, load(sum + c, lanes) / uses); });
      }
      sink(t, first, n, sums, gap);
    }
  });
}

template class Groups<float>;
template class Groups<double>;
template class Groups<BFloat16>;
template class Groups<Half>;

}  // namespace padless
