#include "segments/batch.h"

#include <string>

#include "core/parallel.h"
#include "segments/offsets.h"

namespace padless::segments {
namespace {

[[noreturn]] void refuse(const char* name, const char* rule, int64_t position, int64_t value,
                         int64_t bound) {
  using std::to_string;
  throw std::invalid_argument(std::string(name) + " must " + rule + " " + to_string(bound) +
                              ", but position " + to_string(position) + " holds " +
                              to_string(value) + ".");
}

}  // namespace

Batch::Batch(std::string_view layout, int64_t count, const Array& x, const Array& index) {
  bool batch_first = layout == "batch_first", padded = batch_first || layout == "time_major";
  rows_ = padded ? x.size(0) * x.size(1) : x.size(0);
  if (count < 0 ||
      (padded ? count != x.size(batch_first ? 0 : 1) : count > rows_ + index.numel())) {
    throw std::invalid_argument("input cannot hold " + std::to_string(count) + " sequences.");
  }
  sequences_.resize(count);
  if (padded) {
    padded_length_ = x.size(batch_first ? 1 : 0);
    stride_ = batch_first ? 1 : count;
    read_lengths(index.optional<int64_t>("lengths", {count}), batch_first ? padded_length_ : 1);
  } else if (layout == "packed") {
    read_batch_sizes(index.data<int64_t>("batch_sizes", {index.numel()}), index.numel());
  } else {
    read_offsets(
        "", index.data<int64_t>("offsets", {count + 1}), count, rows_,
        [&](int64_t b, int64_t start, int64_t end) { sequences_[b] = {start, end - start, b}; });
  }
  for (const Sequence& sequence : sequences_) tokens_ += sequence.length;
  auto longer = [](const Sequence& a, const Sequence& b) { return a.length > b.length; };
  if (!std::is_sorted(sequences_.begin(), sequences_.end(), longer)) {
    std::stable_sort(sequences_.begin(), sequences_.end(), longer);
  }
}

void Batch::read_batch_sizes(const int64_t* sizes, int64_t steps) {
  for (int64_t b = 0; b < size(); ++b) sequences_[b] = {b, steps, b};
  int64_t row = 0, running = size();
  for (int64_t t = 0; t < steps; ++t) {
    int64_t count = sizes[t];
    if (count < 0 || count > running) refuse("batch_sizes", "be from 0 to", t, count, running);
    while (running > count) sequences_[--running].length = t;
    steps_.push_back(row);
    row += count;
  }
  if (row != rows_) {
    throw std::invalid_argument("batch_sizes add up to " + std::to_string(row) +
                                ", but there are " + std::to_string(rows_) + " values.");
  }
}

void Batch::read_lengths(const int64_t* lengths, int64_t spacing) {
  for (int64_t b = 0; b < size(); ++b) {
    int64_t length = lengths ? lengths[b] : padded_length_;
    if (length < 0 || length > padded_length_) {
      refuse("lengths", "be from 0 to the padded width,", b, length, padded_length_);
    }
    sequences_[b] = {b * spacing, length, b};
  }
}

void Batch::zero_padding(float* data, int64_t width, int threads) const {
  if (!data || tokens_ == rows_) return;
  parallel(std::min<int64_t>(threads, (rows_ - tokens_) * width / 32768),
           [&](int thread, int count) {
             for (int64_t b = thread; b < size(); b += count) {
               for (int64_t t = sequences_[b].length; t < padded_length_; ++t) {
                 std::fill_n(data + row(sequences_[b], t) * width, width, 0.f);
               }
             }
           });
}

}  // namespace padless::segments
