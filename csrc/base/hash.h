#pragma once

#include <string_view>

#include "base/numbers.h"

// The order of rows depends on every constant here, so none of them may ever change.
namespace tokenfeed {

/// A bijection in which every input bit reaches every output bit (SplitMix64's finaliser).
constexpr u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// Maps 64 random bits to [0, bound).
constexpr u64 below(u64 bits, u64 bound) { return static_cast<u64>((u128{bits} * bound) >> 64); }

/// Random numbers without state. `Key().with(seed).with("rows").with(epoch)` hashes those three
/// parts, in that order, and its `bits(0)`, `bits(1)` and so on are the random numbers.
class Key {
 public:
  constexpr Key with(u64 part) const { return Key(mix(bits(part) + value_)); }

  constexpr Key with(std::string_view text) const {
    Key key = with(text.size());
    for (const char c : text) key = key.with(static_cast<u8>(c));
    return key;
  }

  /// The key's `index`-th random number, of 64 bits.
  constexpr u64 bits(u64 index) const { return mix(value_ + (index + 1) * 0x9e3779b97f4a7c15); }

  constexpr Key() = default;

 private:
  constexpr explicit Key(u64 value) : value_(value) {}

  u64 value_ = 0;
};

}  // namespace tokenfeed
