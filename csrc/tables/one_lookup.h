// One lookup whose tensors Python has not looked at, in any of the forms that torch takes: ids [N]
// with int32 or int64 offsets, [B] or [B + 1], or ids [B, L] with none.
#pragma once

#include "tables/lookup.h"

namespace padless {

class OneLookup {
 public:
  // `whole`, if it is given, gets the offsets as the op has them.
  OneLookup(Array table, Array ids, Array offsets, Array weights, int mode, int64_t padding,
            int64_t bags, Array whole = {})
      : size_(bags + 1) {
    const int64_t count = ids.numel(), given = offsets.numel();
    const bool fits = table.ndim() == 2 && ids.ndim() == (offsets ? 1 : 2) && count < INT32_MAX &&
                      (offsets ? offsets.ndim() == 1 && uint64_t(given - bags) <= 1 && given
                               : ids.size(0) == bags) &&
                      padding < table.size(0) && mode >= 0 && mode < kEach;
    if (!fits) throw std::invalid_argument("the shapes do not make a lookup.");
    if (weights &&
        (mode > kSqrtn || weights.ndim() != ids.ndim() || weights.size(0) != ids.size(0))) {
      throw std::invalid_argument("the weights do not fit.");
    }
    if (whole || given <= bags || !offsets.holds<int64_t>()) {
      own_.resize(whole ? 0 : size_);
      int64_t* to = whole ? whole.data<int64_t>("whole", {size_}) : own_.data();
      to[bags] = count;
      const int64_t step = offsets ? 1 : ids.size(1), known = offsets ? given : bags;
      Ids(offsets).visit([&](auto from) {
        for (int64_t bag = 0; bag < known; ++bag) to[bag] = from[bag] * step;
      });
      nb::dlpack::dltensor view;
      view.data = to, view.ndim = 1, view.dtype = dtype_of<int64_t>(), view.shape = &size_;
      offsets = Array(view, nullptr);
    }
    args = args_of(table, {0, ids, offsets, weights, mode, padding, -1});
  }
  OneLookup(const OneLookup&) = delete;

  static CallArgs args_of(const Array& table, const LookupArgs& lookup) {
    return {"", {table}, {table.size(0)}, {table.size(1)}, {lookup}, 0, false};
  }

  CallArgs args;  // which may point into this object

 private:
  int64_t size_;
  std::vector<int64_t> own_;
};

}  // namespace padless
