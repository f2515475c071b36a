// The hash of an id. Its top 16 bits are the bucket, which decides the shard; its low 32 bits are
// the place to probe; and those between tell most colliding ids apart.
// padless/distributed/_ids.py defines the same in plain PyTorch.
#pragma once

#include <stdexcept>

#include "core/simd.h"

namespace padless {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr int kBucketBits = 16;
constexpr int64_t kBuckets = 1 << kBucketBits;
constexpr int64_t kIdBlock = 64;  // ids whose cache misses overlap

// The output function of SplitMix64 (Steele et al., 2014). No two ids have the same.
PADLESS_INLINE uint64_t mix(uint64_t x) {
  x += kGolden;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

PADLESS_INLINE int64_t bucket_of(int64_t id) { return mix(id) >> (64 - kBucketBits); }

PADLESS_INLINE uint64_t home(uint64_t hash, uint64_t slots) { return uint32_t(hash) * slots >> 32; }

inline void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

}  // namespace padless
