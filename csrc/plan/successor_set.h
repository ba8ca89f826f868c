#pragma once

#include <optional>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

/// A set of numbers below `bound` that quickly finds the next member. Level 0 has a bit for each
/// number. Each higher level has a bit for each 64-bit word of the level below, which is set if
/// that word is not zero.
class SuccessorSet {
 public:
  explicit SuccessorSet(u64 bound) {
    do {
      bound = ceil_div(bound, 64);
      levels_.emplace_back(bound);
    } while (bound > 1);
  }

  void insert(u64 value) {
    for (auto& words : levels_) {
      words[value / 64] |= u64{1} << value % 64;
      value /= 64;
    }
  }

  void erase(u64 value) {
    for (auto& words : levels_) {
      if ((words[value / 64] &= ~(u64{1} << value % 64)) != 0) return;
      value /= 64;
    }
  }

  /// The smallest member that is at least `value`.
  std::optional<u64> at_least(u64 value) const {
    for (u64 level = 0; level < levels_.size() && value / 64 < levels_[level].size(); ++level) {
      if (const u64 bits = levels_[level][value / 64] >> value % 64; bits != 0) {
        value += lowest_bit(bits);
        while (level-- > 0) value = 64 * value + lowest_bit(levels_[level][value]);
        return value;
      }
      value = value / 64 + 1;
    }
    return std::nullopt;
  }

 private:
  static u64 lowest_bit(u64 bits) { return static_cast<u64>(std::countr_zero(bits)); }

  std::vector<std::vector<u64>> levels_;
};

}  // namespace tokenfeed
