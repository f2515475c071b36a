// Working memory that is reused between calls, because faulting in fresh pages can cost as much as
// the arithmetic done on them.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace padless {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
inline void forbid(const void* data, size_t bytes) { __asan_poison_memory_region(data, bytes); }
#else
constexpr bool kSanitized = false;
inline void forbid(const void*, size_t) {}
#endif

// Uninitialized memory aligned to a cache line. Throws std::bad_alloc, so make it before the
// threads.
class Scratch {
 public:
  // A pooled block is whole huge pages. That is a waste if it is small and lives long, so memory
  // that is `held` beyond the call is pooled only from half a page up.
  explicit Scratch(size_t bytes, bool held = false);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  size_t pooled_bytes_ = 0;
};

// Asks for huge pages under a large buffer that is about to be written for the first time. That
// makes one fault of 512.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace padless
