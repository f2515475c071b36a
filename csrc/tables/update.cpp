// The optimizers' rules. padless/ops/tables/_update_reference.py defines them, and _rules.py
// their numbers.
//
//   param   [rows, width]
//   state   [rows, width] each, or [rows] for row-wise Adagrad; float32, or float64 like `param`
//
// Every argument of a call is checked before anything is written. With a large table the cost is
// cache misses, so a row's parameters and state are prefetched, and then read and written once.
#include <nanobind/stl/optional.h>

#include "core/activations.h"
#include "tables/groups.h"

namespace padless {
namespace {

enum Kind { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kFtrl };

struct StepArgs {
  int kind;
  int64_t number;
  double lr, sign, decay, shrink, beta1, one_minus_beta1, beta2, one_minus_beta2, eps;
  bool nesterov;
  double power, l1, l2, l2_shrinkage;
  PADLESS_FIELDS(kind, number, lr, sign, decay, shrink, beta1, one_minus_beta1, beta2,
                 one_minus_beta2, eps, nesterov, power, l1, l2, l2_shrinkage)
};

struct TargetArgs {
  StepArgs step;
  Array param;
  std::vector<Array> state;
  int64_t rows, width;
  PADLESS_FIELDS(step, param, state, rows, width)
};

struct UpdateArgs {
  TargetArgs target;
  Array rows, grad, keys;
  PADLESS_FIELDS(target, rows, grad, keys)
};

template <class V>
PADLESS_INLINE V square_root(V v) {
  for (size_t i = 0; i < sizeof v / sizeof v[0]; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

// x^power, for x >= 0 and power > 0.
PADLESS_INLINE Floats power_of(Floats x, float power) {
  // x = 2^e * m with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
  const auto e = ((Vec<int32_t>)x - std::bit_cast<int32_t>(0.70710678f)) >> 23;
  const Floats m = (Floats)((Words)x - ((Words)e << 23)), s = (m - 1) / (m + 1), s2 = s * s;
  const Floats series = (((s2 * (2.f / 9) + 2.f / 7) * s2 + 2.f / 5) * s2 + 2.f / 3) * s2 + 2;
  const Floats y = (__builtin_convertvector(e, Floats) * 0.693147181f + series * s) * power;
  const Exponential result(clamp(y, -87, 88));
  const Floats finite = y > 88 ? splat(INFINITY) : result.scale * result.rest + result.scale;
  return (x > 0) & (x < INFINITY) ? finite : x;
}

PADLESS_INLINE Vec<double> power_of(Vec<double> x, double power) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::pow(x[i], power);
  return x;
}

// Each of these rounds to one of the two nearest 16-bit floats, going up if `noise`, a fraction of
// 2^32, is within reach of 1. On average that loses nothing.
PADLESS_INLINE Floats round_stochastically(Floats x, Words noise, BFloat16) {
  return x == x ? (Floats)(((Words)x + (noise >> 16)) & 0xffff0000) : x;
}

PADLESS_INLINE Floats round_stochastically(Floats x, Words noise, Half) {
  Floats size = (Floats)((Words)x & 0x7fffffff);
  Floats lift = size < 0x1p-14f ? splat(0x1p-14f) : Floats{};  // spaces subnormals like normals
  Floats rounded = (Floats)(((Words)(size + lift) + (noise >> 19)) & 0xffffe000) - lift;
  return x == x ? (Floats)((Words)rounded | ((Words)x & 0x80000000)) : x;
}

// The rows ids[first, last), out of `count`. Each one's key seeds its rounding to 16 bits.
struct Rows {
  Ids ids, keys;
  int64_t first, last, count;
};

// A parameter, its state, and the numbers of one step.
template <class T>
class Target {
 public:
  using W = Wide<T>;
  using V = Vec<W>;

  explicit Target(const TargetArgs& args) : rows(args.rows), width(args.width), step_(args.step) {
    const auto& state = args.state;
    param_ = args.param.data<T>("the parameter", {rows, width});
    states_ = state.size();
    const int fewest = step_.kind == kSgd ? 0 : step_.kind >= kAdam ? 2 : 1;
    if (states_ < fewest || states_ > 3) throw std::invalid_argument("the state is incomplete.");
    for (int s = 0; s < states_; ++s) {
      state_[s] = state[s].template data<W>("the state", {rows, by_row() ? 1 : width});
    }
  }

  int64_t rows, width;

  bool by_row() const { return step_.kind == kRowwiseAdagrad; }

  // Updates the columns [begin, end) of some rows, whose gradients lie `stride` apart.
  template <class G>
  __attribute__((noinline)) void update(const Rows& some, const G* grads, int64_t stride,
                                        int64_t begin, int64_t end) const {
    // The state of an idle unit decays into denormals and stays there. Zero does as well, unless
    // eps is so small that the root of a denormal matters.
    std::optional<FlushDenormals> flush;
    if (step_.kind == kSgd ? states_ > 0 : W(step_.eps) >= W(1e-13)) flush.emplace();

    // Local copies, which no store can alias, stay in registers.
    const W lr = step_.lr, sign = step_.sign, decay = step_.decay, shrink = step_.shrink,
            eps = step_.eps;
    const W beta1 = step_.beta1, one_minus_beta1 = step_.one_minus_beta1, beta2 = step_.beta2,
            one_minus_beta2 = step_.one_minus_beta2;
    W *first = state_[0], *second = state_[1], *most = state_[2];
    T* param = param_;

    auto gradient = [=](V grad, V old) {
      return decay == 0 ? grad * sign : grad * sign + old * decay;
    };
    auto blend = [](W* old, W keep, V fresh, auto lanes) {
      V next = load(old, lanes) * keep + fresh;
      store(old, next, lanes);
      return next;
    };
    // rule(row, grad) returns a function move(w, g, at, lanes), which updates the state at one
    // vector of the row and returns the parameter's next value there.
    auto apply = [&](auto rule) {
      for (int64_t i = some.first; i < some.last; ++i, grads += stride) {
        if (i + kRowsAhead < some.count) prefetch(some.ids[i + kRowsAhead]);
        const int64_t row = some.ids[i], start = row * width;
        const uint32_t seed = sizeof(T) == 2 ? row_noise(some.keys[i]) : 0;
        auto move = rule(row, grads);
        for_vectors<T>(begin, end, [=](int64_t c, auto lanes) __attribute__((always_inline)) {
          V old = load(param + start + c, lanes);
          V next = move(old * shrink, gradient(load(grads + c, lanes), old), start + c, lanes);
          if constexpr (sizeof(T) == 2) next = round_stochastically(next, noise(seed, c), T{});
          store(param + start + c, next, lanes);
        });
      }
    };
    auto apply_elementwise = [&](auto direction) {
      apply([=](int64_t, const G*) {
        return [=](V w, V g, int64_t at, auto lanes) { return w - direction(g, at, lanes) * lr; };
      });
    };
    auto apply_ftrl = [&](auto raised) {
      const W l1 = step_.l1, l2 = step_.l2, l2_shrinkage = step_.l2_shrinkage, rate = 1 / step_.lr;
      apply([=](int64_t, const G*) {
        return [=](V w, V g, int64_t at, auto lanes) __attribute__((always_inline)) {
          const V before = raised(load(first + at, lanes));
          const V after = raised(blend(first + at, 1, g * g, lanes));
          const V z =
              blend(second + at, 1, g + w * (l2_shrinkage - (after - before) * rate), lanes);
          const V excess = (z < 0 ? splat(-l1) : splat(l1)) - z;
          return (z < 0 ? -z : z) <= l1 ? V{} : excess / (after * rate + l2);
        };
      });
    };

    if (step_.kind == kSgd) {
      apply_elementwise([=, nesterov = step_.nesterov](V g, int64_t at, auto lanes) {
        if (!first) return g;
        V velocity = blend(first + at, beta1, g * one_minus_beta1, lanes);
        return nesterov ? g + velocity * beta1 : velocity;
      });
    } else if (step_.kind == kAdagrad) {
      apply_elementwise([=](V g, int64_t at, auto lanes) {
        return g / (square_root(blend(first + at, 1, g * g, lanes)) + eps);
      });
    } else if (step_.kind == kAdam) {
      apply_elementwise([=](V g, int64_t at, auto lanes) {
        V mean = blend(first + at, beta1, g * one_minus_beta1, lanes);
        V square = blend(second + at, beta2, g * g * one_minus_beta2, lanes);
        if (most) {
          V old = load(most + at, lanes);
          store(most + at, square = old > square ? old : square, lanes);
        }
        return mean / (square_root(square) + eps);
      });
    } else if (step_.kind == kFtrl) {
      const W power = step_.power;
      if (step_.lr <= 0) return;  // the rule divides by it
      if (power == 0.5) return apply_ftrl([](V x) { return square_root(x); });
      apply_ftrl([=](V x) { return power == 0 ? splat(W(1)) : power_of(x, power); });
    } else {
      apply([&](int64_t row, const G* grad) {
        V squares{};
        for_vectors<T>(0, width, [&](int64_t c, auto lanes) {
          V g = gradient(load(grad + c, lanes), load(param + row * width + c, lanes));
          squares += g * g;
        });
        const W scale = 1 / (std::sqrt(first[row] += sum_lanes(squares) / width) + eps);
        return [=](V w, V g, int64_t, auto) { return w - g * scale * lr; };
      });
    }
  }

 private:
  PADLESS_INLINE void prefetch(int64_t row) const {
    prefetch_row(param_ + row * width, width);
    if (by_row()) return __builtin_prefetch(state_[0] + row);
    for (int s = 0; s < states_; ++s) prefetch_row(state_[s] + row * width, width);
  }

  // From step to step this moves by the golden ratio, which covers [0, 1) more evenly than chance.
  uint32_t row_noise(uint64_t key) const {
    return key * 0xC13FA9A9 + uint64_t(step_.number) * 0x9E3779B9;
  }

  PADLESS_INLINE static Words noise(uint32_t seed, uint32_t column) {
    Words lanes;
    for (int i = 0; i < kLanes<float>; ++i) lanes[i] = i;
    return lanes * 0x91E10DA5 + (seed + column * 0x91E10DA5);
  }

  StepArgs step_;
  int states_;
  T* param_;
  W* state_[3] = {};
};

// One parameter's update: `items` rows or, for a dense elementwise rule, blocks of its one row.
struct Job {
  int64_t items, cost;
  std::function<void(int64_t, int64_t)> run;
};

template <class T, class G>
Job make_job(const std::string& op, const UpdateArgs& args) {
  const auto& [target_args, rows, grad_array, key_array] = args;
  const Target<T> target(target_args);
  const Ids ids(rows), keys(key_array ? key_array : rows);
  const int64_t count = rows ? rows.numel() : target.rows, width = target.width;
  const G* grad = grad_array.template data<G>("the gradient", {count, width});
  if (key_array) key_array.template data<int64_t>("keys", {count});
  if (rows) check_ids(op, ids, count, target.rows);
  if (count == 1 && !target.by_row()) {
    constexpr int64_t kBlock = 1024;
    return {ceil_div(width, kBlock), kBlock, [=](int64_t first, int64_t last) {
              target.update({ids, keys, 0, 1, 1}, grad, 0, first * kBlock,
                            std::min(last * kBlock, width));
            }};
  }
  return {width ? count : 0, 4 * row_cost(width), [=](int64_t first, int64_t last) {
            target.update({ids, keys, first, last, count}, grad + first * width, width, 0, width);
          }};
}

// Each update is (target, rows, grad, keys): distinct rows or None for all, their gradients in the
// parameter's dtype or the state's, and None or what seeds each row's rounding in place of its
// index.
void update(const std::string& op, const std::vector<UpdateArgs>& updates, int threads) {
  std::vector<Job> jobs;
  int64_t work = 0;
  for (const UpdateArgs& args : updates) {
    with_float_type(args.target.param, [&]<class T>(T) {
      const bool same = args.grad.holds<T>();
      jobs.push_back(same ? make_job<T, T>(op, args) : make_job<T, Wide<T>>(op, args));
    });
    work += jobs.back().items * jobs.back().cost;
  }
  Tasks tasks(work, threads);
  for (size_t j = 0; j < jobs.size(); ++j) {
    tasks.add(j, jobs[j].items, [&](int64_t i) { return i * jobs[j].cost; });
  }
  tasks.run([&](int, size_t j, int64_t first, int64_t last) { jobs[j].run(first, last); });
}

// Has each lookup read its gradient from a tensor of its own, by giving it as its column the
// distance from `grad` to that tensor.
template <class T>
void read_apart(CheckedCall<T>& call, const Array& grad, const std::vector<Array>& grads) {
  call.width = call.widest;
  const auto base = intptr_t(grad.data<T>("grad", {call.bags, call.width}));
  for (size_t l = 0; l < call.lookups.size(); ++l) {
    Lookup<T>& lookup = call.lookups[l];
    const int64_t bags = grads.at(l).size(0);
    if (bags > call.bags || lookup.start(bags) != lookup.count || lookup.has_argmax()) {
      throw std::invalid_argument("a lookup does not fit its gradient.");
    }
    const auto own = intptr_t(grads[l].template data<T>("grad", {bags, call.width}));
    lookup.column = (own - base) / intptr_t(sizeof(T));
  }
}

// The backward pass of a lookup and the update of its tables, with no gradient in between.
void update_tables(const CallArgs& args, Array grad, Array argmax, const std::vector<Array>& grads,
                   const std::vector<std::optional<TargetArgs>>& given, int threads) {
  with_float_type(grad, [&]<class T>(T) {
    CheckedCall<T> call = checked_call<T>(args, grad.size(0));
    if (!grads.empty()) read_apart(call, grad, grads);
    std::vector<std::optional<Target<T>>> targets;
    std::vector<bool> wanted;
    for (size_t t = 0; t < call.tables; ++t) {
      const auto [rows, width] = args.shape(t);
      const auto& target = targets.emplace_back(given.at(t));
      if (target && (target->rows != rows || target->width != width)) {
        throw std::invalid_argument("a table has changed shape since the forward pass.");
      }
      wanted.push_back(target && width);
    }
    const Groups<T> groups(call, wanted, threads);
    groups.sum(grad, argmax, threads, [&](size_t t, int64_t r, int n, auto* sums, int64_t stride) {
      const Ids ids(groups[t].ids);
      targets[t]->update({ids, ids, r, r + n, groups[t].distinct}, sums, stride, 0,
                         groups[t].width);
    });
  });
}

bool ascending(Array array) {
  const int64_t count = array.numel(), *ids = array.data<int64_t>("rows", {count});
  return std::adjacent_find(ids, ids + count, std::greater_equal()) == ids + count;
}

void advise_huge_pages(Array array) {
  prefer_huge_pages(array.data<uint8_t>("a table", {array.numel()}), array.numel());
}

}  // namespace

void bind_update(nb::module_& m) {
  def_kernel(m, "update", update);
  def_kernel(m, "update_tables", update_tables);
  def_kernel(m, "ascending", ascending);
  def_kernel(m, "prefer_huge_pages", advise_huge_pages);
}

}  // namespace padless
