#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace tokenfeed {

/// 1234567 as "1,234,567".
inline std::string with_commas(std::uint64_t value) {
  std::string text = std::to_string(value);
  for (std::size_t at = text.size(); at > 3; at -= 3) text.insert(at - 3, 1, ',');
  return text;
}

/// Joins text and numbers. Unsigned numbers are counts and get commas; signed ones are ids.
template <class... Parts>
std::string message(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::is_unsigned_v<Part>) {
      text += with_commas(part);
    } else if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

/// The data is at fault.
struct ShardError : std::runtime_error {
  template <class... Parts>
  ShardError(std::string_view path, const Parts&... parts)
      : std::runtime_error(message(path, ": ", parts...)) {}
};

/// An argument is at fault.
struct ConfigError : std::runtime_error {
  template <class... Parts>
  explicit ConfigError(std::string_view first, const Parts&... parts)
      : std::runtime_error(message(first, parts...)) {}
};

/// A saved position is at fault.
struct StateError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace tokenfeed
