#include <pybind11/pybind11.h>

#include "bindings/expander.h"
#include "cuda/kernel.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace tokenfeed;
  module.def("expand", [](std::string_view layout, std::uintptr_t compact, std::uintptr_t buffer,
                          std::uint64_t segments, std::uintptr_t stream) {
    const Expander expander = expander_of(layout, compact, buffer, segments);
    if (const char* error = launch_expansion(expander, reinterpret_cast<void*>(stream))) {
      throw std::runtime_error(error);
    }
  });
}
