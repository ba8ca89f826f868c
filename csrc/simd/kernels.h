#pragma once

#include <span>
#include <string_view>
#include <type_traits>

#include "base/numbers.h"
#include "base/token_type.h"

namespace tokenfeed {

/// The inner loops for one token type. Tokens may be unaligned; nothing past `count` is touched.
struct Kernels {
  /// Writes the index of each token equal to `id` to `found`, and returns how many there are.
  /// `found` must have room for `count` entries.
  u64 (*find)(const std::byte* tokens, u64 count, u64 id, u32* found);
  /// The largest token when all are read as unsigned, so that negative ones rank highest.
  u64 (*highest)(const std::byte* tokens, u64 count);
  void (*to_int32)(const std::byte* tokens, u64 count, i32* out);
  void (*to_int64)(const std::byte* tokens, u64 count, i64* out);

  /// Copies `count` tokens to `out`, as int32 or int64.
  template <class Out>
  void widen(const std::byte* tokens, u64 count, Out* out) const {
    if constexpr (sizeof(Out) == 4) {
      to_int32(tokens, count, out);
    } else {
      to_int64(tokens, count, out);
    }
  }
};

/// The kernels of one instruction set: "avx2", "neon" or "scalar".
struct SimdPath {
  std::string_view name;
  Kernels (*kernels)(TokenType);
};

/// The paths that this CPU can run, best first. The scalar one is always last.
std::span<const SimdPath> available_simd_paths();

/// The path that TOKENFEED_SIMD names, or else the best.
const SimdPath& simd_path();

/// Writes `first`, `first + 1` and so on.
template <class Out>
void count_from(u64 first, Out* out, u64 count);

Kernels avx2_kernels(TokenType type);
Kernels neon_kernels(TokenType type);

/// Makes the `Kernels` for `type` from `Path`, a class with the static templates `find`, `highest`
/// and `widen`.
template <class Path>
Kernels kernels_of(TokenType type) {
  return with_token_type(type, []<class T>(T) {
    using Bits = std::make_unsigned_t<T>;
    return Kernels{Path::template find<Bits>, Path::template highest<Bits>,
                   Path::template widen<T, i32>, Path::template widen<T, i64>};
  });
}

}  // namespace tokenfeed
