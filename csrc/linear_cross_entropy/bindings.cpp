#include <nanobind/stl/string.h>

#include "linear_cross_entropy/problem.h"

namespace padless {
namespace linear_cross_entropy {
namespace {

// These mirror the NamedTuples in ops/linear_cross_entropy/_call.py.
struct Call {
  Array x, weight, targets, bias, negatives, log_q;
  int64_t ignore_index;
  double label_smoothing;
  std::string reduction;
  PADLESS_FIELDS(x, weight, targets, bias, negatives, log_q, ignore_index, label_smoothing,
                 reduction)
};

struct Results {
  Array loss, normalizers, x_grad, weight_grad, bias_grad, target_grad;
  PADLESS_FIELDS(loss, normalizers, x_grad, weight_grad, bias_grad, target_grad)
};

// Returns how many of the ids are not `ignored`.
int64_t check_ids(const char* name, const int64_t* ids, int64_t count, int64_t rows,
                  std::optional<int64_t> ignored) {
  int64_t counted = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (ids[i] == ignored) continue;
    if (ids[i] < 0 || ids[i] >= rows) {
      throw std::out_of_range(std::string("linear_cross_entropy: ") + name + " " +
                              std::to_string(ids[i]) + " at position " + std::to_string(i) +
                              " is out of range for a table of " + std::to_string(rows) + " rows.");
    }
    ++counted;
  }
  return counted;
}

void zero_ignored(const Problem& p, int threads) {
  const std::vector<float> zeros(std::max<int64_t>(p.width, 2));
  parallel_for(p.items, 65536 / row_cost(p.width) + 1, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (p.targets[i] != p.ignore_index) continue;
      if (p.losses) p.losses[i] = 0;
      if (p.normalizers) p.normalizers[2 * i] = p.normalizers[2 * i + 1] = 0;
      if (p.target_grad) p.target_grad[i] = 0;
      if (p.x_grad) p.x_grad.write(i * p.width, p.width, zeros.data());
    }
  });
}

// `upstream` is the loss's gradient, or None for 1. Given `known_normalizers`, the table's gradient
// may be that of only some rows, from `first` on.
void linear_cross_entropy(Call call, Results out, Array upstream, Array known_normalizers,
                          int64_t first, int threads) {
  Problem p{};
  const int64_t n = p.items = call.x.size(0), width = p.width = call.x.size(1);
  const int64_t rows = p.table_rows = call.weight.size(0);
  p.sampled = bool(call.negatives);
  p.first = first;
  p.classes = p.sampled                              ? call.negatives.numel()
              : known_normalizers && out.weight_grad ? out.weight_grad.size(0)
                                                     : rows;
  const bool wide =
      call.x.holds<double>() || call.weight.holds<double>() || out.x_grad.holds<double>();
  if (wide || width == 0 || rows >> 32 || first < 0 ||
      (p.sampled ? first || known_normalizers : first > rows - p.classes)) {
    throw std::invalid_argument("linear_cross_entropy: the kernel cannot take these arguments.");
  }
  p.x = AnyFloats(call.x, "x", {n, width});
  p.weight = AnyFloats(call.weight, "weight", {rows, width});
  p.bias = AnyFloats(call.bias, "bias", {rows});
  p.log_q = AnyFloats(call.log_q, "log_q", {rows});
  p.targets = call.targets.data<int64_t>("targets", {n});
  p.negatives = call.negatives.optional<int64_t>("negatives", {p.classes});
  p.ignore_index = call.ignore_index;
  p.smoothing = call.label_smoothing;
  p.counted = check_ids("target", p.targets, n, rows, p.ignore_index);
  if (p.sampled) check_ids("negative", p.negatives, p.classes, rows, std::nullopt);

  const bool each = call.reduction == "none";
  const double divisor = call.reduction == "mean" ? p.counted : 1;
  const float* const given = upstream.optional<float>("upstream", {each ? n : 1});
  float* const loss = out.loss.optional<float>("loss", {each ? n : 1});
  p.scale = (given && !each ? *given : 1) / std::max(divisor, 1.0);
  p.upstream = each ? given : nullptr;
  p.losses = each ? loss : nullptr;
  p.known_normalizers = known_normalizers.optional<float>("known_normalizers", {n, 2});
  p.normalizers = out.normalizers.optional<float>("normalizers", {n, 2});
  p.x_grad = AnyFloats(out.x_grad, "x_grad", {n, width});
  p.weight_grad = out.weight_grad.optional<float>("weight_grad", {p.classes, width});
  p.bias_grad = out.bias_grad.optional<float>("bias_grad", {p.classes});
  p.target_grad = out.target_grad.optional<float>("target_grad", {n});

  if (p.counted < n) zero_ignored(p, threads);
  double sum = 0;
  if (p.counted) {
    sum = run(p, std::max(threads, 1));
  } else {
    if (p.weight_grad) std::fill_n(p.weight_grad, p.classes * width, 0);
    if (p.bias_grad) std::fill_n(p.bias_grad, p.classes, 0);
  }
  if (loss && !each) *loss = sum / divisor;
}

}  // namespace
}  // namespace linear_cross_entropy

void bind_linear_cross_entropy(nb::module_& m) {
  def_kernel(m, "linear_cross_entropy", linear_cross_entropy::linear_cross_entropy);
}

}  // namespace padless
