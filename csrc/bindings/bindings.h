#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>
#include <string_view>
#include <type_traits>

#include "base/token_type.h"

namespace tokenfeed {

namespace py = pybind11;

void bind_corpus(py::module_& module);
void bind_rows(py::module_& module);
void bind_compat(py::module_& module);
void bind_run(py::module_& module);

/// Text that may hold a path, and so need not be UTF-8.
py::str decode(std::string_view text);

/// An attribute of a Python object. Settings cross as Python's own dataclasses, read by name, so a
/// new one is added in two places: the dataclass, and where it is read.
template <class T>
T get(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

/// The same for an enum, which Python holds as one of `names` and has already checked.
template <class Enum, std::size_t N>
Enum get(py::handle object, const char* name, const std::array<std::string_view, N>& names) {
  return static_cast<Enum>(std::ranges::find(names, get<std::string>(object, name)) -
                           names.begin());
}

/// And for a type of tokens, which Python holds as NumPy's name or as None.
inline std::optional<TokenType> get_type(py::handle object, const char* name) {
  return TokenType::named(get<std::optional<std::string>>(object, name).value_or(""));
}

/// Runs `work` with the GIL released; Python's signal handlers run at its `check_interrupt()`s.
void run_without_gil(const std::function<void()>& work);

template <class Fn>
auto without_gil(Fn&& work) {
  std::optional<std::invoke_result_t<Fn>> result;
  run_without_gil([&] { result.emplace(work()); });
  return std::move(*result);
}

}  // namespace tokenfeed
