#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/numbers.h"

namespace tokenfeed {

/// The integer type of the tokens in a file.
struct TokenType {
  u64 width = 2;  ///< In bytes: 1, 2, 4 or 8.
  bool is_signed = false;

  bool operator==(const TokenType&) const = default;

  /// NumPy's name, such as "uint16".
  std::string name() const { return (is_signed ? "int" : "uint") + std::to_string(8 * width); }

  u64 max_id() const { return kUnlimited >> (64 - 8 * width + is_signed); }

  static std::optional<TokenType> named(std::string_view name) {
    for (const u64 width : {1u, 2u, 4u, 8u}) {
      for (const bool is_signed : {false, true}) {
        if (const TokenType type{width, is_signed}; type.name() == name) return type;
      }
    }
    return std::nullopt;
  }
};

/// Calls `fn` with a zero of the C++ type that `type` stands for, such as `u16{}`. A generic lambda
/// takes the type from that argument.
template <class Fn>
auto with_token_type(TokenType type, Fn&& fn) {
  switch (type.width) {
    case 1:
      return type.is_signed ? fn(std::int8_t{}) : fn(u8{});
    case 2:
      return type.is_signed ? fn(std::int16_t{}) : fn(u16{});
    case 4:
      return type.is_signed ? fn(i32{}) : fn(u32{});
    default:
      return type.is_signed ? fn(i64{}) : fn(u64{});
  }
}

}  // namespace tokenfeed
