#include "core/scratch.h"

#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <sys/mman.h>

#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "core/array.h"

namespace padless {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSmallestPooled = size_t{128} << 10;  // malloc recycles smaller ones itself
constexpr size_t kMostKept = size_t{256} << 20;

struct Block {
  void* data;
  size_t bytes;
};

// Never destroyed: tensors may be freed after static destructors have run.
auto& mutex = *new std::mutex;
auto& idle = *new std::vector<Block>;  // oldest first
size_t idle_bytes = 0;

Block map_block(size_t bytes) {
  bytes = round_up(bytes, kHugePage);
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* data = static_cast<char*>(mapped) + before;
  if (before) munmap(mapped, before);
  munmap(data + bytes, kHugePage - before);
  prefer_huge_pages(data, bytes);
  return {data, bytes};
}

// The smallest idle block that fits without wasting more than it holds, or a new one.
Block take_block(size_t bytes) {
  std::lock_guard lock(mutex);
  auto best = idle.end();
  for (auto it = idle.begin(); it != idle.end(); ++it) {
    bool fits = it->bytes >= bytes && it->bytes <= 2 * bytes + kHugePage;
    if (fits && (best == idle.end() || it->bytes <= best->bytes)) best = it;
  }
  if (best == idle.end()) return map_block(bytes);
  Block block = *best;
  idle.erase(best);
  idle_bytes -= block.bytes;
  return block;
}

void return_block(Block block) {
  if (block.bytes > kMostKept) {
    munmap(block.data, block.bytes);
    return;
  }
  std::lock_guard lock(mutex);
  idle.push_back(block);
  for (idle_bytes += block.bytes; idle_bytes > kMostKept; idle.erase(idle.begin())) {
    munmap(idle.front().data, idle.front().bytes);
    idle_bytes -= idle.front().bytes;
  }
}

// DLPack's DLManagedTensor.
struct ManagedTensor {
  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);
};

// A DLPack capsule of a contiguous float32 tensor whose memory returns to the pool when it dies.
nb::capsule scratch_tensor(std::vector<int64_t> shape) {
  struct Owner {
    Scratch memory;
    std::vector<int64_t> shape, strides;
    ManagedTensor managed;
  };
  std::vector<int64_t> strides(shape.size());
  int64_t count = 1;
  for (size_t axis = shape.size(); axis--; count *= shape[axis]) strides[axis] = count;
  auto* owner = new Owner{Scratch(count * sizeof(float), true), shape, strides, {}};
  auto& tensor = owner->managed.tensor;
  tensor.data = owner->memory.as<void>();
  tensor.device.device_type = nb::device::cpu::value;
  tensor.ndim = shape.size();
  tensor.dtype = dtype_of<float>();
  tensor.shape = owner->shape.data();
  tensor.strides = owner->strides.data();
  owner->managed.context = owner;
  owner->managed.deleter = [](ManagedTensor* self) { delete static_cast<Owner*>(self->context); };
  return nb::steal<nb::capsule>(PyCapsule_New(&owner->managed, "dltensor", nullptr));
}

}  // namespace

Scratch::Scratch(size_t bytes, bool held) {
  // AddressSanitizer guards only what comes from its own allocator.
  if (kSanitized || bytes < (held ? kHugePage / 2 : kSmallestPooled)) {
    data_ = operator new(bytes, std::align_val_t(kCacheLine));
  } else {
    const Block block = take_block(bytes);
    data_ = block.data;
    pooled_bytes_ = block.bytes;
  }
}

Scratch::~Scratch() {
  if (pooled_bytes_) {
    return_block({data_, pooled_bytes_});
  } else {
    operator delete(data_, std::align_val_t(kCacheLine));
  }
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(data), kHugePage);
  uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage * kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void bind_scratch(nb::module_& m) {
  auto unlock = [] { mutex.unlock(); };
  pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  m.def("scratch_tensor", scratch_tensor);
}

}  // namespace padless
