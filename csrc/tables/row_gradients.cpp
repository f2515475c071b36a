// The gradients of a lookup's tables, dense or sparse.
//
//   grad, argmax  [B, width]   as in lookup.cpp
#include "tables/groups.h"

namespace padless {
namespace {

// Each element of `arrays` is a table's whole gradient, which may start uninitialized, or None.
void dense_gradients(const CallArgs& args, Array grad, Array argmax,
                     const std::vector<Array>& arrays, int threads) {
  with_float_type(grad, [&]<class T>(T) {
    const CheckedCall<T> call = checked_call<T>(args, grad.size(0));
    std::vector<T*> outs;
    std::vector<bool> wanted;
    for (size_t t = 0; t < call.tables; ++t) {
      const auto [rows, width] = args.shape(t);
      T* out = arrays.at(t).template optional<T>("out", {rows, width});
      outs.push_back(out);
      wanted.push_back(out);
      if (!out) continue;
      prefer_huge_pages(out, rows * width * sizeof(T));
      parallel_for(rows * width, 65536, threads,
                   [=](int64_t begin, int64_t end) { std::fill(out + begin, out + end, T{}); });
    }
    const Groups<T> groups(call, wanted, threads);
    groups.sum(grad, argmax, threads, [&](size_t t, int64_t r, int n, auto* sums, int64_t stride) {
      const int64_t width = groups[t].width, *ids = groups[t].ids + r;
      for (int i = 0; i < n; ++i) copy_row(outs[t] + ids[i] * width, sums + i * stride, width);
    });
  });
}

// Writes each table's distinct ids, ascending, and their gradients. allocate(counts) returns a pair
// of tensors for each table, or None where the table is not wanted.
template <class Out, class T>
void write_sparse(const CheckedCall<T>& call, const Groups<T>& groups, Array grad, Array argmax,
                  nb::handle allocate, int threads) {
  std::vector<int64_t> counts;
  std::vector<std::pair<int64_t*, Out*>> outs(call.tables);
  for (size_t t = 0; t < call.tables; ++t) counts.push_back(groups[t].distinct);
  {
    nb::gil_scoped_acquire gil;
    nb::object pairs = allocate(counts);
    for (size_t t = 0; t < call.tables; ++t) {
      if (counts[t] == 0) continue;
      auto [ids, values] = nb::cast<std::pair<Array, Array>>(pairs[t]);  // Python keeps them alive
      outs[t] = {ids.template data<int64_t>("ids", {counts[t]}),
                 values.template data<Out>("values", {counts[t], groups[t].width})};
    }
  }
  groups.sum(grad, argmax, threads, [&](size_t t, int64_t r, int n, auto* sums, int64_t stride) {
    const int64_t width = groups[t].width;
    auto [ids, values] = outs[t];
    std::copy_n(groups[t].ids + r, n, ids + r);
    for (int i = 0; i < n; ++i) copy_row(values + (r + i) * width, sums + i * stride, width);
  });
}

void sparse_gradients(const CallArgs& args, Array grad, Array argmax,
                      const std::vector<bool>& wanted, nb::handle allocate, int threads) {
  with_float_type(grad, [&]<class T>(T) {
    const CheckedCall<T> call = checked_call<T>(args, grad.size(0));
    write_sparse<T>(call, Groups<T>(call, wanted, threads), grad, argmax, allocate, threads);
  });
}

// This is the gradient of `embedding` into a table that has a row for every integer.
void sum_by_id(Array ids, Array values, nb::handle allocate, int threads) {
  with_float_type(values, [&]<class T>(T) {
    Lookup<T> lookup;
    CheckedCall<T> call;
    lookup.ids = Ids(ids);
    lookup.count = call.bags = ids.numel();
    lookup.width = values.size(1);
    call.add(lookup);
    write_sparse<Wide<T>>(call, Groups<T>(call, {true}, threads, true), values, Array(), allocate,
                          threads);
  });
}

}  // namespace

void bind_row_gradients(nb::module_& m) {
  def_kernel(m, "dense_gradients", dense_gradients);
  def_kernel(m, "sparse_gradients", sparse_gradients);
  def_kernel(m, "sum_by_id", sum_by_id);
}

}  // namespace padless
