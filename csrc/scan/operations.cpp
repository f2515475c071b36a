// The kernel of each instruction. ops/scan/_reference.py defines the same operations in PyTorch.
#include <cmath>

#include "core/philox.h"
#include "scan/functions.h"
#include "scan/program.h"

namespace padless::scan {
namespace {

using Bound = BoundInstruction;

// `F` takes three vectors, and the loads of those past `Arguments` are never made.
template <int Arguments, auto F>
void elementwise(const Bound& in, const Rows& rows) {
  const Matrix<float> out = in.operand(0, rows), a = in.operand(1, rows),
                      b = Arguments > 1 ? in.operand(2, rows) : a,
                      c = Arguments > 2 ? in.operand(3, rows) : a;
  const int64_t count = rows.count, width = in.width;
  for (int64_t i = 0; i < count; ++i) {
    float *to = out[i], *x = a[i], *y = b[i], *z = c[i];
    for (int64_t j = 0; j < width; j += kWidth) {
      store(to + j, F(load(x + j), load(y + j), load(z + j)));
    }
  }
}

template <class Function>
PADLESS_INLINE Floats each_lane(Floats a, Floats b, Function function) {
  for (int lane = 0; lane < kWidth; ++lane) a[lane] = function(a[lane], b[lane]);
  return a;
}

PADLESS_INLINE Floats truth(Vec<int32_t> mask) { return mask ? splat(1.f) : Floats{}; }

void fill(const Bound& in, const Rows& rows) {
  for (int64_t i = 0; i < rows.count; ++i) std::fill_n(in.operand(0, rows)[i], in.width, in.number);
}

void parameter(const Bound& in, const Rows& rows) {
  for (int64_t i = 0; i < rows.count; ++i) {
    std::copy_n(in.memory.data, in.width, in.operand(0, rows)[i]);
  }
}

// Copies exactly `width` floats, and asks for as many at `next`. The last vector overlaps the one
// before, because masked stores are slow on some CPUs.
PADLESS_INLINE void copy_exactly(const float* from, float* to, int64_t width, const float* next) {
  if (width < kWidth) {
    for (int64_t j = 0; j < kWidth - 1; ++j) {
      if (j < width) to[j] = from[j];
    }
  } else {
    for (int64_t j = 0; j < width - kWidth; j += kWidth) {
      __builtin_prefetch(next + j, 0, 2);
      store(to + j, load(from + j));
    }
    store(to + width - kWidth, load(from + width - kWidth));
  }
  __builtin_prefetch(next + width - 1, 0, 2);
}

// The tokens of a step lie far apart, so each tile prefetches the next one's.
template <bool Store>
void transfer(const Bound& in, const Rows& rows) {
  const Matrix<float> buffer = in.operand(Store, rows), tensor = in.memory;
  const int64_t count = rows.count, width = in.width, ahead = std::clamp<int64_t>(count, 4, 16);
  for (int64_t i = 0; i < count; ++i) {
    float* item = tensor[rows.tokens[i].row];
    const float* next = tensor[rows.tokens[std::min(i + ahead, rows.known - 1)].row];
    copy_exactly(Store ? buffer[i] : item, Store ? item : buffer[i], width, next);
  }
}

// A number depends on its row and column alone, so the backward pass draws the same again.
void uniform(const Bound& in, const Rows& rows) {
  const Philox philox(in.seed);
  for (int64_t i = 0; i < rows.count; ++i) {
    float* out = in.operand(0, rows)[i];
    const uint64_t first = (uint64_t(in.p) << 44) + rows.tokens[i].row * ceil_div(in.width, 4);
    for (int64_t j = 0; j < in.width;) {
      Words words[4];
      philox.draw(first + j / 4, words);
      for (int k = 0; k < 4 && j < in.width; ++k, j += kWidth) {
        store(out + j, __builtin_convertvector((Vec<int32_t>)(words[k] >> 8), Floats) * 0x1p-24f);
      }
    }
  }
}

void gather(const Bound& in, const Rows& rows) {
  for (int64_t i = 0; i < rows.count; ++i) {
    float *out = in.operand(0, rows)[i], *a = in.operand(1, rows)[i];
    for (int64_t j = 0; j < in.width; ++j) out[j] = a[in.indices[j]];
  }
}

void scatter(const Bound& in, const Rows& rows) {
  for (int64_t i = 0; i < rows.count; ++i) {
    float *out = in.operand(0, rows)[i], *a = in.operand(1, rows)[i];
    std::fill_n(out, in.width, 0.f);
    for (int64_t j = 0; j < in.q; ++j) out[in.indices[j]] += a[j];
  }
}

// Here and below, groups are written in ascending order, so each mends the overrun of the last.
void expand(const Bound& in, const Rows& rows) {
  const int64_t n = in.p, inner = in.q;
  for (int64_t i = 0; i < rows.count; ++i) {
    float *out = in.operand(0, rows)[i], *a = in.operand(1, rows)[i];
    for (const float* end = out + in.width; out < end; out += n * inner, a += inner) {
      if (inner == 1) {
        const Floats value = splat(*a);
        for (int64_t k = 0; k < n; k += kWidth) store(out + k, value);
        continue;
      }
      for (int64_t k = 0; k < n; ++k) {
        for (int64_t j = 0; j < inner; j += kWidth) store(out + k * inner + j, load(a + j));
      }
    }
  }
}

template <bool Max>
PADLESS_INLINE Floats combine(Floats a, Floats b) {
  return Max ? maximum(a, b) : a + b;
}

template <bool Max, int Distance = kWidth / 2, size_t... I>
PADLESS_INLINE Floats across_lanes(Floats v, std::index_sequence<I...> lanes) {
  v = combine<Max>(v, shuffle<(I ^ Distance)...>(v, v));
  if constexpr (Distance > 1) v = across_lanes<Max, Distance / 2>(v, lanes);
  return v;
}

// The sum or the maximum of the first n lanes of term(0), term(kWidth), ..., in every lane.
template <bool Max, class Term>
PADLESS_INLINE Floats fold(int64_t n, Term term) {
  const Floats neutral = splat(Max ? -kInfinity : 0.f);
  Floats even = neutral, odd = neutral;
  int64_t j = 0;
  for (; j + 2 * kWidth <= n; j += 2 * kWidth) {
    even = combine<Max>(even, term(j));
    odd = combine<Max>(odd, term(j + kWidth));
  }
  Vec<int32_t> lane;
  for (int k = 0; k < kWidth; ++k) lane[k] = k;
  for (; j < n; j += kWidth) even = combine<Max>(even, lane < int32_t(n - j) ? term(j) : neutral);
  return across_lanes<Max>(combine<Max>(even, odd), std::make_index_sequence<kWidth>{});
}

template <bool Max>
void reduce(const Bound& in, const Rows& rows) {
  const int64_t n = in.p, inner = in.q;
  for (int64_t i = 0; i < rows.count; ++i) {
    float *out = in.operand(0, rows)[i], *a = in.operand(1, rows)[i];
    for (const float* end = out + in.width; out < end; out += inner, a += n * inner) {
      if (inner == 1) {
        store(out, fold<Max>(n, [=](int64_t j) { return load(a + j); }));
        continue;
      }
      for (int64_t j = 0; j < inner; j += kWidth) {
        Floats total = load(a + j);
        for (int64_t k = 1; k < n; ++k) total = combine<Max>(total, load(a + k * inner + j));
        store(out + j, total);
      }
    }
  }
}

// A layer or RMS norm of a, or with `Gradient` the gradient of a, given that of the norm in b.
template <bool Gradient>
void normalize(const Bound& in, const Rows& rows) {
  const int64_t n = in.p;
  const float share = 1.f / n;
  for (int64_t i = 0; i < rows.count; ++i) {
    for (int64_t group = 0; group < in.width; group += n) {
      float *out = in.operand(0, rows)[i] + group, *a = in.operand(1, rows)[i] + group;
      auto average = [&](auto term) { return fold<false>(n, term) * share; };
      const Floats mean = in.r ? average([=](int64_t j) { return load(a + j); }) : Floats{};
      auto centered = [=](int64_t j) { return load(a + j) - mean; };
      const float variance = average([=](int64_t j) { return centered(j) * centered(j); })[0];
      const float scale = 1 / std::sqrt(variance + in.number);
      if constexpr (Gradient) {
        const float* b = in.operand(2, rows)[i] + group;
        const Floats shift = in.r ? average([=](int64_t j) { return load(b + j); }) : Floats{};
        const Floats slope =
            average([=](int64_t j) { return load(b + j) * centered(j); }) * scale * scale;
        for (int64_t j = 0; j < n; j += kWidth) {
          store(out + j, (load(b + j) - shift - centered(j) * slope) * scale);
        }
      } else {
        for (int64_t j = 0; j < n; j += kWidth) store(out + j, centered(j) * scale);
      }
    }
  }
}

// Row 0 of the memory holds the sum, and row 1 what rounding has taken from it (Kahan, 1965).
void accumulate(const Bound& in, const Rows& rows) {
  const Matrix<float> a = in.operand(1, rows), memory = in.memory;
  const int64_t count = rows.count, width = in.width;
  for (int64_t j = 0; j < width; j += kWidth) {
    Floats term = load(memory[1] + j);
    for (int64_t i = 0; i < count; ++i) term += load(a[i] + j);
    const Floats before = load(memory[0] + j), after = before + term;
    store(memory[0] + j, after);
    store(memory[1] + j, absolute(after) < kInfinity ? term - (after - before) : Floats{});
  }
}

void product(const Bound& in, const Rows& rows) {
  const bool backwards = rows.known % 2;  // any changing bit serves: the sums do not depend on it
  multiply(rows.count, round_up(in.width, kWidth), in.q, Left::rows(in.operand(1, rows)),
           Right::packed(in.memory.data, in.q), in.operand(0, rows), in.operand(2, rows),
           backwards);
}

void outer(const Bound& in, const Rows& rows) {
  multiply(in.width, round_up(in.q, kWidth), rows.count, Left::columns(in.operand(1, rows)),
           Right::rows(in.operand(2, rows)), in.memory, in.memory);
}

#define PADLESS_VECTORS(name, arguments, ...)                                                      \
  Operation {                                                                                      \
    name, Form::kElementwise, arguments,                                                           \
        elementwise<arguments,                                                                     \
                    [](Floats a, [[maybe_unused]] Floats b, [[maybe_unused]] Floats c) -> Floats { \
                      return __VA_ARGS__;                                                          \
                    }>                                                                             \
  }
#define PADLESS_LANES(name, arguments, ...) \
  PADLESS_VECTORS(name, arguments,          \
                  each_lane(a, b, [](float x, [[maybe_unused]] float y) { return __VA_ARGS__; }))

const Operation kOperations[] = {
    PADLESS_VECTORS("copy", 1, a),
    PADLESS_VECTORS("abs", 1, absolute(a)),
    PADLESS_VECTORS("exp", 1, exponential(a)),
    PADLESS_VECTORS("expm1", 1, exponential_less_one(a)),
    PADLESS_VECTORS("log", 1, logarithm(a)),
    PADLESS_VECTORS("log1p", 1, logarithm_of_one_plus(a)),
    PADLESS_VECTORS("erf", 1, error_function(a)),
    PADLESS_VECTORS("sigmoid", 1, 1 / (1 + exponential(-a))),
    PADLESS_VECTORS("tanh", 1, tanh(a)),
    PADLESS_LANES("sqrt", 1, std::sqrt(x)),
    PADLESS_LANES("floor", 1, std::floor(x)),
    PADLESS_LANES("round", 1, std::nearbyint(x)),
    PADLESS_LANES("sin", 1, std::sin(x)),
    PADLESS_LANES("cos", 1, std::cos(x)),
    PADLESS_LANES("pow", 2, std::pow(x, y)),
    PADLESS_LANES("atan2", 2, std::atan2(x, y)),
    PADLESS_VECTORS("add", 2, a + b),
    PADLESS_VECTORS("sub", 2, a - b),
    PADLESS_VECTORS("mul", 2, (a * b)),
    PADLESS_VECTORS("div", 2, a / b),
    PADLESS_VECTORS("lt", 2, truth(a < b)),
    PADLESS_VECTORS("le", 2, truth(a <= b)),
    PADLESS_VECTORS("eq", 2, truth(a == b)),
    PADLESS_VECTORS("maximum", 2, maximum(a, b)),
    PADLESS_VECTORS("minimum", 2, -maximum(-a, -b)),
    PADLESS_VECTORS("sigmoid_gradient", 2, (b * a * (1 - a))),
    PADLESS_VECTORS("tanh_gradient", 2, (b * (1 - a * a))),
    PADLESS_VECTORS("multiply_add", 3, (a * b + c)),
    PADLESS_VECTORS("lerp", 3, absolute(c) < 0.5f ? a + c * (b - a) : b - (b - a) * (1 - c)),
    PADLESS_VECTORS("where", 3, a != 0 ? b : c),
    {"fill", Form::kFill, 0, fill},
    {"parameter", Form::kParameter, 0, parameter},
    {"input", Form::kLoad, 0, transfer<false>},
    {"output", Form::kStore, 1, transfer<true>},
    {"uniform", Form::kUniform, 0, uniform},
    {"gather", Form::kGather, 1, gather},
    {"scatter", Form::kScatter, 1, scatter},
    {"expand", Form::kExpand, 1, expand},
    {"sum", Form::kReduce, 1, reduce<false>},
    {"max", Form::kReduce, 1, reduce<true>},
    {"normalize", Form::kNormalize, 1, normalize<false>},
    {"normalize_gradient", Form::kNormalize, 2, normalize<true>},
    {"accumulate", Form::kAccumulate, 1, accumulate},
    {"product", Form::kProduct, 2, product},
    {"outer", Form::kOuter, 2, outer},
};

}  // namespace

std::span<const Operation> operations() { return kOperations; }

}  // namespace padless::scan
