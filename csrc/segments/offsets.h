// Checks on offsets: `count + 1` positions that rise from 0 to `total`, the number of values.
// Sequence b has the values [offsets[b], offsets[b + 1]).
//
// Errors are std::invalid_argument, worded as in Python. They start with `op`, unless it is empty.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace padless::segments {

// Whether offsets[first] to offsets[last] start at 0 or more, and never fall. It has no branch and
// does not throw, so each thread can check its own range.
inline bool rising(const int64_t* offsets, int64_t first, int64_t last) {
  int64_t signs = offsets[first];
  for (int64_t b = first; b < last; ++b) {
    signs |= offsets[b + 1] | (uint64_t(offsets[b + 1]) - offsets[b]);
  }
  return signs >= 0;
}

// Calls body(b, start, end) for each sequence, and throws at the first bad offset. Each offset is
// read once, so the body gets what was checked even if another thread writes to the tensor.
template <class Body>
void read_offsets(const std::string& op, const int64_t* offsets, int64_t count, int64_t total,
                  Body body) {
  using std::to_string;
  auto fail = [&](const std::string& rule, int64_t at, const std::string& value) {
    throw std::invalid_argument((op.empty() ? op : op + ": ") + "offsets must " + rule +
                                ", but position " + to_string(at) + " holds " + value + ".");
  };
  int64_t start = offsets[0];
  if (start != 0) fail("start at 0", 0, to_string(start));
  for (int64_t b = 0; b < count; ++b) {
    const int64_t end = offsets[b + 1];
    if (end < start) fail("not decrease", b + 1, to_string(end) + " after " + to_string(start));
    body(b, start, end);
    start = end;
  }
  if (start != total) {
    fail("end at the number of values, " + to_string(total), count, to_string(start));
  }
}

inline void check_offsets(const std::string& op, const int64_t* offsets, int64_t count,
                          int64_t total) {
  if (offsets[0] == 0 && offsets[count] == total && rising(offsets, 0, count)) return;
  read_offsets(op, offsets, count, total, [](int64_t, int64_t, int64_t) {});
}

}  // namespace padless::segments
