#pragma once

#include <array>
#include <span>

#include "base/numbers.h"

namespace tokenfeed {

/// NumPy's legacy `RandomState`, a Mersenne Twister.
class NumpyRandom {
 public:
  explicit NumpyRandom(u32 seed);

  /// What `RandomState.shuffle` does, for up to 2^32 items.
  void shuffle(std::span<u32> items);

 private:
  static constexpr u64 kWords = 624;

  void refill();

  std::array<u32, kWords> state_;
  std::array<u32, kWords> outputs_;
  u64 used_ = kWords;
};

}  // namespace tokenfeed
