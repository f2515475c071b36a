// One head's items are short runs far apart, which the hardware does not fetch ahead: waiting for
// them took a third of the time on short rows. So the next row, in the order of its memory, or the
// next tile of a long one, is asked for a little at a time between the products.
#pragma once

#include <algorithm>

#include "core/simd.h"

namespace padless::attention {

// `count` runs of `bytes`, which start `stride` bytes apart.
struct Runs {
  const char* first;
  int64_t count, stride, bytes;
};

// Rows of up to this many items are fetched whole, and longer ones a tile at a time.
constexpr int64_t kPrefetchedItems = 256;

class Prefetcher {
 public:
  // Spreads `all` over that many calls of `step`, in place of whatever was left.
  template <int N>
  void start(const Runs (&all)[N], int64_t steps) {
    static_assert(N <= kMost);
    longest_ = 0;
    for (int i = 0; i < N; ++i) {
      runs_[i] = all[i];
      longest_ = std::max(longest_, all[i].count);
    }
    size_ = N, done_ = 0;
    share_ = ceil_div(longest_, std::max<int64_t>(steps, 1));
  }

  void step() {
    const int64_t end = std::min(done_ + share_, longest_);
    for (int64_t n = done_; n < end; ++n) {
      for (int i = 0; i < size_; ++i) {
        const Runs& runs = runs_[i];
        if (n >= runs.count) continue;
        const char* run = runs.first + n * runs.stride;
        for (int64_t at = 0; at < runs.bytes; at += kCacheLine) __builtin_prefetch(run + at, 0, 2);
      }
    }
    done_ = end;
  }

 private:
  static constexpr int kMost = 8;
  Runs runs_[kMost];
  int size_ = 0;
  int64_t done_ = 0, share_ = 0, longest_ = 0;
};

}  // namespace padless::attention
