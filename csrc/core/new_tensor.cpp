#include "core/new_tensor.h"

#include <cstdlib>
#include <new>

#include "core/scratch.h"

namespace padless {
namespace {

// DLPack's DLManagedTensorVersioned, and what it points to. The elements follow it.
struct Managed {
  uint32_t major_version = 1, minor_version = 0;
  void* context = nullptr;
  void (*deleter)(Managed*) = [](Managed* self) { std::free(self); };
  uint64_t flags = 0;
  nb::dlpack::dltensor tensor;
  int64_t shape[4], strides[4];
};

}  // namespace

NewTensor::NewTensor(std::span<const int64_t> shape) {
  Managed header;
  int64_t count = 1;
  for (size_t axis = shape.size(); axis--;) {
    header.shape[axis] = shape[axis];
    header.strides[axis] = std::max<int64_t>(count, 1);
    if (__builtin_mul_overflow(count, shape[axis], &count) || count >> 60) throw std::bad_alloc();
  }
  // malloc recycles small blocks faster than an aligned allocation does.
  void* memory = std::malloc(sizeof(Managed) + kCacheLine + count * sizeof(float));
  if (!memory) throw std::bad_alloc();
  Managed* managed = new (memory) Managed(header);
  data = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(managed + 1), kCacheLine));
  prefer_huge_pages(data, count * sizeof(float));

  nb::dlpack::dltensor& described = managed->tensor;
  described.data = data;
  described.device.device_type = nb::device::cpu::value;
  described.ndim = shape.size();
  described.dtype = dtype_of<float>();
  described.shape = managed->shape;
  described.strides = managed->strides;
  void* made = nullptr;
  if (exchange_api->adopt(managed, &made) != 0) throw nb::python_error();
  tensor = nb::steal(static_cast<PyObject*>(made));
}

}  // namespace padless
