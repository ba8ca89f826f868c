#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>
#include <string_view>
#include <type_traits>

namespace tokenfeed {

namespace py = pybind11;

void bind_corpus(py::module_& module);
void bind_rows(py::module_& module);
void bind_compat(py::module_& module);
void bind_feed(py::module_& module);

/// Text that may hold a path, and so need not be UTF-8.
py::str decode(std::string_view text);

/// Runs `work` with the GIL released; Python's signal handlers run at its `check_interrupt()`s.
void run_without_gil(const std::function<void()>& work);

template <class Fn>
auto without_gil(Fn&& work) {
  std::optional<std::invoke_result_t<Fn>> result;
  run_without_gil([&] { result.emplace(work()); });
  return std::move(*result);
}

}  // namespace tokenfeed
