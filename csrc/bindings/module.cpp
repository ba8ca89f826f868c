#include "base/error.h"
#include "bindings/bindings.h"
#include "simd/kernels.h"

namespace tokenfeed {
namespace {

void raise(const char* name, const std::exception& error) {
  // Bytes that aren't UTF-8 are escaped, so that the message can be printed whatever a file or its
  // name holds.
  const std::string_view text = error.what();
  const auto message = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
  py::set_error(py::module_::import("tokenfeed._base.errors").attr(name), message);
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ShardError& error) {
    raise("ShardError", error);
  } catch (const ConfigError& error) {
    raise("ConfigError", error);
  } catch (const StateError& error) {
    raise("StateError", error);
  }
}

}  // namespace

}  // namespace tokenfeed

PYBIND11_MODULE(_core, module) {
  using namespace tokenfeed;
  py::register_local_exception_translator(translate);
  module.def("simd_path", [] { return simd_path().name; });
  bind_remote(module);
  bind_corpus(module);
  bind_documents(module);
  bind_rows(module);
  bind_compat(module);
  bind_run(module);
}
