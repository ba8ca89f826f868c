#include <unordered_map>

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

py::object attribute(py::handle object, const char* name) {
  static auto& strings = *new std::unordered_map<const char*, py::str>;  // The GIL guards it.
  auto found = strings.find(name);
  if (found == strings.end()) {
    found = strings.emplace(name, py::module_::import("sys").attr("intern")(name)).first;
  }
  return object.attr(found->second);
}

py::str decode(std::string_view text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeFSDefaultAndSize(text.data(), static_cast<Py_ssize_t>(text.size())));
}

py::array array_of(std::unique_ptr<Memory> memory, const py::dtype& dtype) {
  const Memory& owned = *memory;
  const py::capsule owner = capsule_of(std::move(memory));
  return {dtype, static_cast<py::ssize_t>(owned.size()) / dtype.itemsize(), owned.data(), owner};
}

}  // namespace tokenfeed

PYBIND11_MODULE(_core, module) {
  using namespace tokenfeed;
  py::register_local_exception_translator(translate);
  module.def("simd_path", [] { return simd_path().name; });
  bind_remote(module);
  bind_corpus(module);
  bind_rows(module);
  bind_compat(module);
  bind_run(module);
}
