// Structs that are read from a Python object's attributes of the same names, such as a NamedTuple's
// fields. The order of the fields, and any that the struct leaves out, do not matter.
//
//   struct Weights {
//     Array input, hidden;
//     PADLESS_FIELDS(input, hidden)
//   };
//
// An Array borrows its tensor, so the object must hold it, and not compute it in a property.
#pragma once

#include <nanobind/nanobind.h>

#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#define PADLESS_FIELDS(...)                                \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

namespace padless {

template <class T>
concept HasFields = requires { T::kFieldNames; };

inline std::vector<PyObject*> intern_names(const char* separated_by_commas) {
  std::vector<PyObject*> names;
  std::istringstream list(separated_by_commas);
  for (std::string name; std::getline(list >> std::ws, name, ',');) {
    names.push_back(PyUnicode_InternFromString(name.c_str()));
  }
  return names;
}

}  // namespace padless

template <padless::HasFields T>
struct nanobind::detail::type_caster<T> {
  NB_TYPE_CASTER(T, const_name("NamedTuple"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    static const std::vector<PyObject*> names = padless::intern_names(T::kFieldNames);
    auto name = names.begin();
    auto read = [&]<class Field>(Field& field) {
      const object attribute = steal(PyObject_GetAttr(source.ptr(), *name++));
      if (!attribute.is_valid()) PyErr_Clear();
      make_caster<Field> caster;
      if (!attribute.is_valid() || !caster.from_python(attribute, flags, cleanup)) return false;
      field = std::move(caster).operator cast_t<Field&&>();
      return true;
    };
    return std::apply([&](auto&... fields) { return (read(fields) && ...); }, value.fields());
  }
};
