#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "base/interrupt.h"
#include "base/numbers.h"

namespace tokenfeed {

/// NumPy's legacy `RandomState`, a Mersenne Twister.
class NumpyRandom {
 public:
  explicit NumpyRandom(u32 seed) {
    state_[0] = seed;
    for (u32 i = 1; i < kWords; ++i) {
      state_[i] = 1812433253u * (state_[i - 1] ^ state_[i - 1] >> 30) + i;
    }
  }

  /// What `RandomState.shuffle` does, for up to 2^32 items.
  void shuffle(std::span<u32> items) {
    // Each item is swapped with a random partner. The partners don't depend on the items, so many
    // are drawn ahead and prefetched, which lets their cache misses overlap.
    constexpr u64 kAhead = 48;
    std::array<u32, 8192 + kAhead> partners{};
    for (u64 last = items.size() - !items.empty(); last > 0;) {
      check_interrupt();
      const auto mask = static_cast<u32>(std::bit_ceil(last + 1) - 1);
      const u64 count = std::min(partners.size() - kAhead, last - mask / 2);
      for (u64 made = 0; made < count;) {
        if (used_ == kWords) refill();
        u64 at = used_;
        for (; at < kWords && made < count; ++at) {
          const u32 drawn = partners[made] = outputs_[at] & mask;
          made += drawn <= last - made;
        }
        used_ = at;
      }
      for (u64 i = 0; i < count; ++i, --last) {
        __builtin_prefetch(items.data() + partners[i + kAhead], 1);
        std::swap(items[last], items[partners[i]]);
      }
    }
  }

 private:
  static constexpr u64 kWords = 624;

  /// Makes the next `kWords` outputs at once. The compiler can vectorise this, unlike std::mt19937.
  void refill() {
    constexpr u64 kShift = 397;
    const auto twist = [this](u64 i, u64 next, u64 far) {
      const u32 joined = (state_[i] & 0x80000000u) | (state_[next] & 0x7fffffffu);
      state_[i] = state_[far] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0dfu);
    };
    for (u64 i = 0; i < kWords - kShift; ++i) twist(i, i + 1, i + kShift);
    for (u64 i = kWords - kShift; i < kWords - 1; ++i) twist(i, i + 1, i + kShift - kWords);
    twist(kWords - 1, 0, kShift - 1);
    for (u64 i = 0; i < kWords; ++i) {
      u32 word = state_[i] ^ state_[i] >> 11;
      word ^= word << 7 & 0x9d2c5680u;
      word ^= word << 15 & 0xefc60000u;
      outputs_[i] = word ^ word >> 18;
    }
    used_ = 0;
  }

  std::array<u32, kWords> state_;
  std::array<u32, kWords> outputs_;
  u64 used_ = kWords;
};

}  // namespace tokenfeed
