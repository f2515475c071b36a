// For each query, the k rows of the table with the highest score, x . weight[id] + bias[id].
//
//   x            [Q, D]
//   weight       [V, D]
//   excluded     [E]      ids to pass over; query q's are [offsets[q], offsets[q + 1])
//   scores, ids  [Q, k]   best first, and then -inf and -1 if too few ids remain
//
// A block of queries reads the table once, a tile at a time. Each score is compared with its
// query's k-th best so far, and only those that pass are looked at again. Threads take different
// blocks if there are enough queries, and otherwise different parts of the table.
//
// Every score of a call is summed in the same order, so equal rows tie exactly, and the result does
// not depend on the thread count.
//
// An int8 table is multiplied in integers only to bound each score from above (int8_filter.h). What
// passes is scored with the float32 query, so the result is that of the dequantized table.
#include <vector>

#include "core/any_floats.h"
#include "core/arena.h"
#include "linear_topk/int8_filter.h"
#include "linear_topk/lanes.h"
#include "linear_topk/selection.h"
#include "segments/offsets.h"

namespace padless {
namespace linear_topk {
namespace {

// Up to this many queries would leave too many vector lanes idle, and use dot products instead.
constexpr int64_t kFewQueries = kWidth / 2;
// A block of this many queries does enough arithmetic on a row to hide reading it.
constexpr int64_t kEnoughQueries = 64, kEnoughForInt8 = 4 * kWidth;
constexpr int64_t kMostQueries = 128;
// Rows of the table. Whole vectors, and whole register tiles: `multiply` sums in another order in
// those that are not full.
constexpr int64_t kSmallestTile = 8 * kTileRows, kLargestTile = 2 * kSmallestTile;
constexpr int64_t kMostBytes = 8 << 20;  // of queries and candidates, on all threads together
// Enough reads in flight to cover the latency of memory.
constexpr int64_t kBytesAhead = 2048;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct Problem {
  int64_t queries, width, rows, k;  // Q, D, V
  AnyFloats x, weight, bias, scores;
  Int8Table table;  // if there is no `weight`
  int64_t* ids;
  const int64_t *excluded, *offsets;
};

struct Plan {
  Plan(const Problem& p, int threads) : few(p.queries <= (p.weight ? kFewQueries : 1)) {
    const double work = double(p.rows) * row_cost(p.width) * ceil_div(p.queries, kFewQueries);
    threads = std::clamp<double>(work / 131072, 1, threads);
    const int64_t enough = p.weight ? kEnoughQueries : kEnoughForInt8;
    for (teams = threads; teams > 1; --teams) {
      if (threads % teams == 0 && p.queries >= teams * enough) break;
    }
    parts = threads / teams;
    k = std::min(p.k, p.rows);
    capacity = Selection::capacity_for(k, ceil_div(p.rows, parts));
    const int64_t per_query = threads * (capacity * sizeof(Key) + p.width * sizeof(float));
    const int64_t most = std::clamp<int64_t>(kMostBytes / per_query, kWidth, kMostQueries);
    const int64_t blocks = round_up(ceil_div(p.queries, most), teams);
    block = few ? p.queries : round_up(ceil_div(p.queries, blocks), kWidth);
    tile = p.width <= 256 ? kLargestTile : kSmallestTile;
  }

  bool few;
  int teams, parts;  // each team takes a block of queries, and splits the table into parts
  int64_t block, tile, k, capacity;
};

// One block of queries against one part of the table.
class Search {
 public:
  Search(const Problem& p, const Plan& plan, Arena& arena, Key* keys)
      : p_(p),
        plan_(plan),
        x_(arena.take(p.weight ? kWidth : plan.block, p.width)),
        x_transposed_(arena.take(plan.few || !p.weight ? 0 : packed_size(p.width, plan.block))),
        filter_(arena, p.weight || plan.few ? 0 : p.width, plan.block, plan.tile),
        rows_(arena.take(plan.tile, p.width)),
        bias_(arena.take(plan.tile)),
        scales_(arena.take(plan.tile)),
        scores_(arena.take(plan.tile, plan.block)),
        thresholds_(arena.take(plan.block)),
        hits_(reinterpret_cast<uint32_t*>(arena.take(plan.tile * ceil_div(plan.block, kWidth)))),
        pairs_(reinterpret_cast<uint32_t*>(arena.take(p.weight ? 0 : plan.tile * plan.block + 1))),
        keys_(keys),
        selections(plan.block) {}

  // `sets` has each query's excluded ids.
  void run(int64_t first, int64_t count, int64_t begin, int64_t end, const IdSet* sets) {
    const int64_t width = p_.width;
    for (int64_t q = 0; q < plan_.block; ++q) {
      selections[q] = {keys_ + q * plan_.capacity, 0, 0, q < count ? sets[q] : IdSet()};
      thresholds_[q] = q < count ? kNaN : std::numeric_limits<float>::infinity();
    }
    for (int64_t q = 0; q < count; q += kWidth) {
      const int64_t n = std::min<int64_t>(kWidth, count - q);
      const Matrix<float> x = x_.from(p_.weight ? 0 : q, 0);
      for (int64_t i = 0; i < n; ++i) p_.x.read((first + q + i) * width, width, x[i]);
      if (!plan_.few && p_.weight) pack_transposed(x, n, width, x_transposed_, q);
    }
    if (!plan_.few && !p_.weight) filter_.set_queries(x_, count);
    std::fill_n(bias_, plan_.tile, 0);
    std::fill_n(scales_, plan_.tile, 1);
    for (int64_t id = begin; id < end; id += plan_.tile) {
      const int64_t n = std::min(plan_.tile, end - id);
      if (p_.bias) p_.bias.read(id, n, bias_);
      if (!p_.weight) {
        search_int8(count, id, n);
      } else if (!plan_.few) {
        search_by_product(count, id, n, std::min(plan_.tile, end - id - n));
      } else if (n % kWidth) {
        search_by_dots(count, id, n, rows(id, n, round_up(n, kWidth)));
      } else {
        p_.weight.with_elements(id * width, [&]<class T>(T* data) {
          search_by_dots(count, id, n, Matrix<const T>{data, width});
        });
      }
    }
    for (int64_t q = 0; q < count; ++q) selections[q].cut_back(plan_.k);
  }

 private:
  // The rows or codes [id, id + n) as float32, and then zeros up to `padded` rows.
  Matrix<const float> rows(int64_t id, int64_t n, int64_t padded) {
    if (p_.weight.floats() && n == padded) return {p_.weight.floats() + id * p_.width, p_.width};
    for (int64_t r = 0; r < n; ++r) {
      p_.weight ? p_.weight.read((id + r) * p_.width, p_.width, rows_[r])
                : copy_row(rows_[r], p_.table.codes[id + r], p_.width);
    }
    for (int64_t r = n; r < padded; ++r) fill_row(rows_[r], 0, p_.width);
    return rows_;
  }

  // A vector holds one query's scores for neighbouring rows.
  template <class T>
  void search_by_dots(int64_t count, int64_t id, int64_t n, Matrix<const T> rows) {
    const int64_t width = p_.width;
    for (int64_t r = 0; r < n; r += kWidth) {
      const uint32_t real = (1u << std::min<int64_t>(kWidth, n - r)) - 1;
      uintptr_t ahead = reinterpret_cast<uintptr_t>(rows[r + kWidth]) + kBytesAhead;
      for (int64_t q = 0; q < count; ++q, ahead = 0) {
        const Floats products = dot_products(x_[q], rows.from(r, 0), width, ahead);
        const Floats scores = products * load(scales_ + r) + load(bias_ + r);
        uint32_t passed = not_at_most(scores, splat(thresholds_[q])) & real;
        for (; passed; passed &= passed - 1) {
          const int lane = std::countr_zero(passed);
          offer(q, scores[lane], id + r + lane);
        }
      }
    }
  }

  // A vector holds one row's scores for neighbouring queries. `following` rows are prefetched.
  void search_by_product(int64_t count, int64_t id, int64_t n, int64_t following) {
    const int64_t padded = round_up(n, kTileRows), columns = round_up(count, kWidth);
    const Matrix<float> scores = scores_;
    multiply(padded, columns, p_.width, Left::rows(rows(id, n, padded)),
             Right::packed(x_transposed_, p_.width), scores, {}, false,
             p_.weight.span((id + n) * p_.width, following * p_.width));
    // Listing the vectors that have a hit first leaves this loop with no branch to mispredict.
    static_assert(kMostQueries <= 256 && kWidth <= 16);
    uint32_t* const hits = hits_;
    const float* const bias = bias_;
    int64_t found = 0;
    for (int64_t q = 0; q < columns; q += kWidth) {
      const Floats threshold = load(thresholds_ + q);
      const uint32_t real = (1u << std::min<int64_t>(kWidth, count - q)) - 1;
      for (int64_t r = 0; r < n; ++r) {
        const uint32_t passed = not_at_most(load(scores[r] + q) + bias[r], threshold) & real;
        hits[found] = make_hit(r, q, passed);
        found += passed != 0;
      }
    }
    for_each_hit(hits, found,
                 [&](int64_t r, int64_t q) { offer(q, scores[r][q] + bias[r], id + r); });
  }

  void search_int8(int64_t count, int64_t id, int64_t n) {
    const Matrix<const Code> codes = p_.table.codes.from(id, 0);
    for (int64_t r = 0; r < n; ++r) scales_[r] = p_.table.scale(id + r);
    if (plan_.few && n % kWidth) return search_by_dots(1, id, n, rows(id, n, round_up(n, kWidth)));
    if (plan_.few) return search_by_dots(1, id, n, codes);
    const int64_t found = filter_.run({codes, n, scales_, bias_}, thresholds_, hits_);
    // Each step is a loop of its own, so that no score waits for a mispredicted branch.
    uint32_t* const pairs = pairs_;
    float* const scores = scores_.data;
    int64_t listed = 0, kept = 0;
    for_each_hit(hits_, found, [&](int64_t r, int64_t q) {
      pairs[listed] = r << 16 | q;
      listed += r < n && q < count;
    });
    for (int64_t i = 0; i < listed; ++i) {
      const int64_t r = pairs[i] >> 16, q = pairs[i] & 0xffff;
      scores[kept] = dot(x_[q], codes[r], p_.width) * scales_[r] + bias_[r];
      pairs[kept] = pairs[i];
      kept += !(scores[kept] <= thresholds_[q]);
    }
    for (int64_t i = 0; i < kept; ++i) offer(pairs[i] & 0xffff, scores[i], id + (pairs[i] >> 16));
  }

  // Ids come in ascending order, so a score that only equals the threshold has lost the tie.
  PADLESS_INLINE void offer(int64_t q, float score, int64_t id) {
    Selection& best = selections[q];
    if (best.offer(score, id, plan_.k, plan_.capacity)) thresholds_[q] = score_of(best.least);
  }

  const Problem& p_;
  const Plan& plan_;
  Matrix<float> x_;
  float* x_transposed_;
  Int8Filter filter_;
  Matrix<float> rows_;
  float *bias_, *scales_;
  Matrix<float> scores_;
  float* thresholds_;  // NaN lets every score pass
  uint32_t *hits_, *pairs_;
  Key* keys_;

 public:
  std::vector<Selection> selections;
};

// Merges what the parts of the table gave for the query in `slot` of their block.
void write_result(const Problem& p, const Plan& plan, const Search* parts, int64_t slot,
                  int64_t query, Key* merged) {
  Selection all{merged, 0, 0, {}};
  for (int part = 0; part < plan.parts; ++part) {
    const Selection& each = parts[part].selections[slot];
    std::copy_n(each.keys, each.size, merged + all.size);
    all.size += each.size;
    all.cut_back(plan.k);
  }
  std::sort(merged, merged + all.size, std::greater<>());
  for (int64_t j = 0; j < p.k; j += kWidth) {
    const int64_t n = std::min<int64_t>(kWidth, p.k - j);
    float scores[kWidth] = {};
    for (int64_t i = 0; i < n; ++i) {
      const bool real = j + i < all.size;
      scores[i] = real ? score_of(merged[j + i]) : -std::numeric_limits<float>::infinity();
      p.ids[query * p.k + j + i] = real ? id_of(merged[j + i]) : -1;
    }
    p.scores.write(query * p.k + j, n, scores);
  }
}

void run(const Problem& p, int threads) {
  const Plan plan(p, threads);
  const int workers = plan.teams * plan.parts;
  const int64_t per_round = plan.teams * plan.block;
  const int mergers = std::min<int64_t>(workers, p.queries);
  const int64_t keys_each = plan.block * plan.capacity, merged_each = std::min(2 * plan.k, p.rows);
  Arena sizes;
  Search(p, plan, sizes, nullptr);
  const Scratch floats(workers * sizes.used() * sizeof(float));
  const Scratch keys((workers * keys_each + mergers * merged_each) * sizeof(Key));
  Key* const merged = keys.as<Key>() + workers * keys_each;
  Arena arena(floats.as<float>());
  std::vector<Search> searches;
  searches.reserve(workers);
  for (int w = 0; w < workers; ++w) {
    searches.emplace_back(p, plan, arena, keys.as<Key>() + w * keys_each);
  }
  std::vector<IdSet> sets(per_round);
  std::vector<uint32_t> slots;

  for (int64_t first = 0; first < p.queries; first += per_round) {
    const int64_t count = std::min(per_round, p.queries - first);
    if (p.offsets) {
      const int64_t* const offsets = p.offsets + first;
      auto slots_before = [&](int64_t q) { return IdSet::slots_for(offsets[q] - offsets[0], q); };
      slots.resize(slots_before(count));
      parallel_for(count, 1 + count * 16384 / slots.size(), workers, [&](int64_t q, int64_t end) {
        for (; q < end; ++q) {
          sets[q] = IdSet(&slots[slots_before(q)], slots_before(q + 1) - slots_before(q));
          sets[q].assign(p.excluded + offsets[q], offsets[q + 1] - offsets[q]);
        }
      });
    }
    parallel(workers, [&](int thread, int given) {
      for (int w = thread; w < workers; w += given) {
        const int64_t q = w / plan.parts * plan.block, part = w % plan.parts;
        if (q >= count) continue;
        searches[w].run(first + q, std::min(plan.block, count - q), p.rows * part / plan.parts,
                        p.rows * (part + 1) / plan.parts, &sets[q]);
      }
    });
    parallel(mergers, [&](int thread, int given) {
      for (int64_t q = count * thread / given; q < count * (thread + 1) / given; ++q) {
        write_result(p, plan, &searches[q / plan.block * plan.parts], q % plan.block, first + q,
                     merged + thread * merged_each);
      }
    });
  }
}

// This mirrors the NamedTuple in ops/linear_topk/_call.py.
struct Call {
  Array x, weight, bias, excluded, offsets, scales;
  int64_t k;
  PADLESS_FIELDS(x, weight, bias, excluded, offsets, scales, k)
};

void check_excluded(const Problem& p, int64_t total) {
  using std::to_string;
  segments::check_offsets("linear_topk", p.offsets, p.queries, total);
  for (int64_t i = 0; i < total; ++i) {
    if (p.excluded[i] >= 0 && p.excluded[i] < p.rows) continue;
    const int64_t q = std::upper_bound(p.offsets, p.offsets + p.queries, i) - p.offsets - 1;
    throw std::out_of_range("linear_topk: id " + to_string(p.excluded[i]) + " at position " +
                            to_string(i - p.offsets[q]) + " of row " + to_string(q) +
                            " of exclude is out of range for a table of " + to_string(p.rows) +
                            " rows.");
  }
}

void linear_topk(Call call, Array scores, Array ids, int threads) {
  Problem p{};
  p.queries = call.x.size(0), p.width = call.x.size(1), p.rows = call.weight.size(0), p.k = call.k;
  const bool wide = call.x.holds<double>() || call.weight.holds<double>() ||
                    call.bias.holds<double>() || scores.holds<double>();
  const bool deep = call.scales && p.width > int8::kMostDepth;
  if (wide || deep || !scores || p.width == 0 || p.rows == 0 || p.rows >> 32 || p.k < 0) {
    throw std::invalid_argument("linear_topk: the kernel cannot take these arguments.");
  }
  p.x = AnyFloats(call.x, "x", {p.queries, p.width});
  if (call.scales) {
    p.table = Int8Table(call.weight, call.scales, p.rows, p.width);
  } else {
    p.weight = AnyFloats(call.weight, "weight", {p.rows, p.width});
  }
  p.bias = AnyFloats(call.bias, "bias", {p.rows});
  p.scores = AnyFloats(scores, "scores", {p.queries, p.k});
  p.ids = ids.data<int64_t>("ids", {p.queries, p.k});
  if (call.excluded) {
    p.excluded = call.excluded.data<int64_t>("exclude", {call.excluded.numel()});
    p.offsets = call.offsets.data<int64_t>("offsets", {p.queries + 1});
    check_excluded(p, call.excluded.numel());
  }
  if (p.queries && p.k) run(p, std::max(threads, 1));
}

}  // namespace
}  // namespace linear_topk

void bind_linear_topk(nb::module_& m) { def_kernel(m, "linear_topk", linear_topk::linear_topk); }

}  // namespace padless
