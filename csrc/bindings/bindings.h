#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "base/token_type.h"

namespace tokenfeed {

namespace py = pybind11;

void bind_corpus(py::module_& module);
void bind_rows(py::module_& module);
void bind_compat(py::module_& module);
void bind_run(py::module_& module);

/// Makes a Python string as os.fsdecode does, since text that holds a path need not be UTF-8.
py::str decode(std::string_view text);

/// Reads an attribute of a Python object. Settings reach the core as Python's own dataclasses, so a
/// new setting needs only a field in its dataclass and a call to `get`.
template <class T>
T get(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

/// Reads an enum, which Python holds as one of the strings in `names` and has already checked.
template <class Enum>
Enum get(py::handle object, const char* name, std::span<const std::string_view> names) {
  return static_cast<Enum>(std::ranges::find(names, get<std::string>(object, name)) -
                           names.begin());
}

/// Reads a token type, which Python holds as NumPy's name for it, or as None.
inline std::optional<TokenType> get_type(py::handle object, const char* name) {
  return TokenType::named(get<std::optional<std::string>>(object, name).value_or(""));
}

/// Runs `work` with the GIL released. Python's signal handlers still run, inside its calls to
/// `check_interrupt()`. Throws if a mapped file that `work` read has changed.
void run_without_gil(const std::function<void()>& work);

template <class Fn>
auto without_gil(Fn&& work) {
  std::optional<std::invoke_result_t<Fn>> result;
  run_without_gil([&] { result.emplace(work()); });
  return std::move(*result);
}

}  // namespace tokenfeed
