#pragma once

#include <random>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

/// Seeds a Mersenne Twister as Python does: with `init_by_array` of the 2002 reference code.
struct ArraySeed {
  using result_type = u32;

  template <class Words>
  void generate(Words state, Words end) const {
    const auto size = static_cast<u32>(end - state);
    const auto folded = [&](u32 i) { return static_cast<u32>(state[i] ^ state[i] >> 30); };
    state[0] = 19650218;
    for (u32 i = 1; i < size; ++i) state[i] = 1812433253u * folded(i - 1) + i;

    u32 at = 1;
    const auto stir = [&](u32 factor, u32 addend) {
      state[at] = (static_cast<u32>(state[at]) ^ folded(at - 1) * factor) + addend;
      if (++at == size) {
        state[0] = state[size - 1];
        at = 1;
      }
    };
    const u32 key_words = seed >> 32 == 0 ? 1 : 2;
    for (u32 i = 0; i < size; ++i) {
      const u32 word = i % key_words;
      stir(1664525u, static_cast<u32>(seed >> 32 * word) + word);
    }
    for (u32 i = 1; i < size; ++i) stir(1566083941u, -at);
    state[0] = 0x80000000u;
  }

  u64 seed;
};

/// What Python's `random.Random(seed).shuffle(items)` does.
inline void python_shuffle(std::vector<u64>& items, u64 seed) {
  ArraySeed words{seed};
  std::mt19937 twister(words);
  for (u64 left = items.size(); left > 1; --left) {
    u64 chosen = left;
    while (chosen >= left) chosen = twister() >> (32 - std::bit_width(left));
    std::swap(items[left - 1], items[chosen]);
  }
}

}  // namespace tokenfeed
