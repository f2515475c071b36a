// The extension module. It is compiled once per instruction set, under the name PADLESS_BUILD.
#include "core/array.h"
#include "core/int8.h"

namespace padless {

void bind_attention(nb::module_& m);
void bind_along_rows(nb::module_& m);
void bind_dropout_add(nb::module_& m);
void bind_fingerprint(nb::module_& m);
void bind_linear_cross_entropy(nb::module_& m);
void bind_linear_topk(nb::module_& m);
void bind_peak(nb::module_& m);
void bind_recurrent(nb::module_& m);
void bind_lookup(nb::module_& m);
void bind_int8_lookup(nb::module_& m);
void bind_row_gradients(nb::module_& m);
void bind_update(nb::module_& m);
void bind_scan(nb::module_& m);
void bind_scratch(nb::module_& m);
void bind_id_index(nb::module_& m);

// The builds that this CPU can run, slowest first.
static nb::list builds() {
  nb::list names;
  names.append("baseline");
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.append("avx2");  // every such CPU has F16C too
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
#endif
  return names;
}

}  // namespace padless

#define PADLESS_MODULE(name, m) NB_MODULE(name, m)  // expands `name` first

PADLESS_MODULE(PADLESS_BUILD, m) {
  using namespace padless;
  nb::object tensor = nb::module_::import_("torch").attr("Tensor");
  auto capsule = nb::cast<nb::capsule>(tensor.attr("__dlpack_c_exchange_api__"));
  exchange_api = static_cast<const ExchangeApi*>(capsule.data());
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  is_neg = nb::object(tensor.attr("is_neg")).release().ptr();
  storage_offset = nb::object(tensor.attr("storage_offset")).release().ptr();
  if (exchange_api->major_version != 1 || !exchange_api->borrow) {
    throw nb::import_error("this release of torch does not offer version 1 of DLPack's C API");
  }

  m.def("builds", builds);
  // For tests: asks for one variant of the int8 products, and says which is then in use.
  m.def("use_int8_dot_product",
        [](bool wanted) { return int8::use_dot_product = wanted && int8::has_dot_product(); });
  bind_attention(m);
  bind_along_rows(m);
  bind_dropout_add(m);
  bind_fingerprint(m);
  bind_linear_cross_entropy(m);
  bind_linear_topk(m);
  bind_peak(m);
  bind_recurrent(m);
  bind_lookup(m);
  bind_int8_lookup(m);
  bind_row_gradients(m);
  bind_update(m);
  bind_scan(m);
  bind_scratch(m);
  bind_id_index(m);
}
