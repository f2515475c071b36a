// A torch tensor as the kernels see it. It arrives through DLPack, so nothing links against
// libtorch.
//
// Python validates what users pass and words the errors. The checks here are the second line: they
// make sure that no mistake there, and no tensor changed since, reaches memory it does not own.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/fields.h"
#include "core/simd.h"

namespace nb = nanobind;

namespace padless {

// The start of DLPack's DLPackExchangeAPI, version 1. It lends a tensor for a tenth of the cost of
// making a capsule.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  void* unused[3];
  int (*adopt)(void* managed_tensor, void** py_object);
  int (*borrow)(void* py_object, nb::dlpack::dltensor* out);
};

// These are torch's, and are set when the module loads.
inline const ExchangeApi* exchange_api = nullptr;
inline PyTypeObject* tensor_type = nullptr;
inline PyObject *is_neg = nullptr, *storage_offset = nullptr;

template <class T>
constexpr nb::dlpack::dtype dtype_of() {
  using Code = nb::dlpack::dtype_code;
  if constexpr (std::is_same_v<T, Half>) {
    return {uint8_t(Code::Float), 16, 1};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {uint8_t(Code::Bfloat), 16, 1};
  } else {
    return nb::dtype<T>();
  }
}

// A borrowed CPU tensor, or nothing where Python passed None. Valid until the call returns.
class Array {
 public:
  Array() = default;
  Array(const nb::dlpack::dltensor& tensor, const char* flaw)
      : tensor_(tensor), given_(true), flaw_(flaw) {}

  explicit operator bool() const { return given_; }
  int ndim() const { return given_ ? tensor_.ndim : 0; }

  int64_t size(int axis) const {
    if (axis < 0 || axis >= ndim()) throw std::invalid_argument("a tensor has too few dimensions");
    return tensor_.shape[axis];
  }

  int64_t numel() const {
    int64_t n = given_;
    for (int axis = 0; axis < ndim(); ++axis) n *= size(axis);
    return n;
  }

  template <class T>
  bool holds() const {
    return given_ && tensor_.dtype == dtype_of<std::remove_const_t<T>>();
  }

  // The elements, once they are known to be contiguous Ts, as many as the product of `shape`.
  template <class T>
  T* data(const char* name, std::initializer_list<int64_t> shape) const {
    int64_t expected = 1;
    for (int64_t size : shape) expected *= size;
    T* first = elements<T>(name);
    if (numel() != expected) {
      fail(name, "has " + std::to_string(numel()) + " elements, not " + std::to_string(expected));
    }
    if (!contiguous()) fail(name, "is not contiguous");
    return first;
  }

  // The same, but null for None.
  template <class T>
  T* optional(const char* name, std::initializer_list<int64_t> shape) const {
    return given_ ? data<T>(name, shape) : nullptr;
  }

  // The first element of Ts of exactly this shape, of which only the last axis must be contiguous.
  template <class T>
  T* strided(const char* name, std::initializer_list<int64_t> shape) const {
    T* first = elements<T>(name);
    if (!std::equal(shape.begin(), shape.end(), tensor_.shape, tensor_.shape + ndim())) {
      fail(name, "has the wrong shape");
    }
    const int last = ndim() - 1;
    if (numel() && size(last) > 1 && stride(last) != 1) fail(name, "has strided features");
    return first;
  }

  // In elements, for an axis that exists.
  int64_t stride(int axis) const {
    if (tensor_.strides) return tensor_.strides[axis];
    return axis + 1 < ndim() ? size(axis + 1) * stride(axis + 1) : 1;
  }

 private:
  template <class T>
  T* elements(const char* name) const {
    if (flaw_) fail(name, flaw_);
    if (!holds<T>()) fail(name, "is missing or has the wrong dtype");
    if (!tensor_.data && numel()) fail(name, "has no storage");
    return reinterpret_cast<T*>(static_cast<char*>(tensor_.data) + tensor_.byte_offset);
  }

  bool contiguous() const {
    if (!tensor_.strides || numel() == 0) return true;
    int64_t stride = 1;
    for (int axis = ndim() - 1; axis >= 0; stride *= size(axis--)) {
      if (size(axis) > 1 && tensor_.strides[axis] != stride) return false;
    }
    return true;
  }

  [[noreturn]] static void fail(const char* name, const std::string& problem) {
    throw std::invalid_argument(std::string(name) + " " + problem + ".");
  }

  nb::dlpack::dltensor tensor_;
  bool given_ = false;
  const char* flaw_ = nullptr;  // why its elements cannot be read
};

// Calls body(T{}) with the floating-point type that `array` holds.
template <class Body>
void with_float_type(const Array& array, Body body) {
  if (array.holds<float>()) return body(float{});
  if (array.holds<double>()) return body(double{});
  if (array.holds<BFloat16>()) return body(BFloat16{});
  if (array.holds<Half>()) return body(Half{});
  throw std::invalid_argument("expected float16, bfloat16, float32 or float64.");
}

// Binds a kernel that runs without the GIL, and any of whose Arrays may be None.
template <class Result, class... Args>
void def_kernel(nb::module_& m, const char* name, Result (*kernel)(Args...)) {
  m.def(name, kernel, nb::call_guard<nb::gil_scoped_release>(),
        ((void)sizeof(Args), nb::arg().none())...);
}

}  // namespace padless

template <>
struct nb::detail::type_caster<padless::Array> {
  NB_TYPE_CASTER(padless::Array, const_name("torch.Tensor | None"))

  __attribute__((noinline)) bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    value = {};
    if (source.is_none()) return true;
    dlpack::dltensor tensor;
    const bool borrowed = PyObject_TypeCheck(source.ptr(), padless::tensor_type) &&
                          padless::exchange_api->borrow(source.ptr(), &tensor) == 0;
    if (borrowed && tensor.device.device_type == device::cpu::value) {
      value = padless::Array(tensor, flaw_of(source, tensor));
    } else {
      value = padless::Array({}, "is not a dense tensor on the CPU");
    }
    if (!borrowed) PyErr_Clear();
    return true;
  }

  // What DLPack does not say.
  static const char* flaw_of(handle source, const dlpack::dltensor& tensor) noexcept {
    auto ask = [&](PyObject* method) {
      object answer = steal(PyObject_CallOneArg(method, source.ptr()));
      if (!answer.is_valid()) PyErr_Clear();
      return answer;
    };
    if (ask(padless::is_neg).ptr() == Py_True) {
      return "is a lazily negated view: call resolve_neg() on it";
    }
    // Once a storage is freed, a view's address is its offset from null. Only a low one can be.
    const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
    if (address == 0 || address >> 44) return nullptr;
    const object offset = ask(padless::storage_offset);
    const uint64_t items = offset.is_valid() ? PyLong_AsLongLong(offset.ptr()) : 0;
    return items * (tensor.dtype.bits / 8) == address ? "has no storage" : nullptr;
  }
};
