#pragma once

#include <algorithm>

#include "base/numbers.h"

namespace tokenfeed {

/// The kernels as plain loops. The AVX2 and NEON kernels use them too, for the last few tokens that
/// don't fill a vector.
struct Scalar {
  template <class T>
  static u64 find_from(u64 first, const std::byte* tokens, u64 count, u64 id, u32* found) {
    u64 hits = 0;
    for (u64 i = first; i < count; ++i) {
      if (load<T>(tokens + i * sizeof(T)) == static_cast<T>(id)) {
        found[hits++] = static_cast<u32>(i);
      }
    }
    return hits;
  }

  template <class T>
  static u64 find(const std::byte* tokens, u64 count, u64 id, u32* found) {
    return find_from<T>(0, tokens, count, id, found);
  }

  template <class T>
  [[gnu::always_inline]] static inline u64 highest(const std::byte* tokens, u64 count) {
    T top = 0;
    for (u64 i = 0; i < count; ++i) top = std::max(top, load<T>(tokens + i * sizeof(T)));
    return top;
  }

  template <class T, class Out>
  [[gnu::always_inline]] static inline void widen(const std::byte* tokens, u64 count, Out* out) {
    for (u64 i = 0; i < count; ++i) out[i] = static_cast<Out>(load<T>(tokens + i * sizeof(T)));
  }
};

}  // namespace tokenfeed
