#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <unordered_map>

#include "base/thread.h"
#include "base/token_type.h"
#include "corpus/corpus.h"

namespace tokenfeed {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

void bind_remote(py::module_& module);
void bind_corpus(py::module_& module);
void bind_documents(py::module_& module);
void bind_rows(py::module_& module);
void bind_compat(py::module_& module);
void bind_run(py::module_& module);

/// Makes a Python string as os.fsdecode does, since text that holds a path need not be UTF-8.
inline py::str decode(std::string_view text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeFSDefaultAndSize(text.data(), static_cast<Py_ssize_t>(text.size())));
}

/// As `object.attr(name)`, but it makes the Python string of each literal `name` only once.
inline py::object attribute(py::handle object, const char* name) {
  static auto& strings = *new std::unordered_map<const char*, py::str>;  // The GIL guards it.
  auto found = strings.find(name);
  if (found == strings.end()) {
    found = strings.emplace(name, py::module_::import("sys").attr("intern")(name)).first;
  }
  return object.attr(found->second);
}

/// Reads an attribute of a Python object. Settings reach the core as Python's own dataclasses, so a
/// new setting needs only a field in its dataclass and a call to `get`.
template <class T>
T get(py::handle object, const char* name) {
  return attribute(object, name).cast<T>();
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

/// Runs `work`, which reads no file, with the GIL released. Python's signal handlers still run,
/// inside its calls to `check_interrupt()`.
void run_without_gil(const std::function<void()>& work);

/// The same for work that reads files, whose result it returns. Throws if a mapped file that `work`
/// read has changed.
///
/// If the files `may_stall`, another thread does the work, so that Ctrl-C is noticed even during a
/// read. `work` may then outlive this call, so it must capture by value, and no Python object.
template <class Fn>
auto read_without_gil(bool may_stall, Fn work) {
  const auto result = std::make_shared<std::optional<std::invoke_result_t<Fn>>>();
  auto task = [result, work = std::move(work)] { verified([&] { result->emplace(work()); }); };
  run_without_gil([&] { may_stall ? run_aside(std::move(task)) : task(); });
  return std::move(**result);
}

/// Calls `work(corpus)` by `read_without_gil`.
template <class Fn>
auto read_corpus(const Corpus& corpus, Fn work) {
  return read_without_gil(corpus.may_stall(), [corpus, work] { return work(corpus); });
}

/// A Python object that owns `value`.
template <class T>
py::capsule capsule_of(T value) {
  return py::capsule(new T(std::move(value)), [](void* kept) { delete static_cast<T*>(kept); });
}

/// A NumPy array that takes over `memory`.
inline py::array array_of(std::unique_ptr<Memory> memory, const py::dtype& dtype) {
  const Memory& owned = *memory;
  const py::capsule owner = capsule_of(std::move(memory));
  return {dtype, static_cast<py::ssize_t>(owned.size()) / dtype.itemsize(), owned.data(), owner};
}

}  // namespace tokenfeed
