#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tokenfeed {

static_assert(std::endian::native == std::endian::little, "token files are little-endian");

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
__extension__ using u128 = unsigned __int128;
__extension__ using i128 = __int128;

inline constexpr u64 kUnlimited = ~u64{0};

constexpr u64 ceil_div(u64 a, u64 b) { return a / b + (a % b != 0); }

/// The test for 1 spares the usual case a division.
constexpr u64 round_up(u64 a, u64 multiple) {
  return multiple == 1 ? a : ceil_div(a, multiple) * multiple;
}

/// Reads a value that may be unaligned, as the arrays of a Megatron index are.
template <class T>
T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

/// The half-open range [begin, end).
struct Range {
  u64 begin = 0;
  u64 end = 0;

  u64 size() const { return end - begin; }
  bool contains(u64 at) const { return begin <= at && at < end; }
};

}  // namespace tokenfeed
