// Working memory that is reused between calls, because faulting in fresh pages can cost as much as
// the arithmetic done on them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace padless {

// Uninitialized memory aligned to a cache line. Throws std::bad_alloc, so make it before the
// threads.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  size_t bytes_;
};

// Asks for huge pages under a large buffer that is about to be written for the first time. That
// makes one fault of 512.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace padless
