#if defined(__aarch64__)

#include <arm_neon.h>

#include "simd/kernels.h"
#include "simd/scalar.h"

namespace tokenfeed {
namespace {

uint8x16_t load_vector(const std::byte* at) { return vld1q_u8(reinterpret_cast<const u8*>(at)); }

/// Compares the tokens in the 16 bytes at `at` with `id`. The result has four bits for each byte,
/// which are set if that byte's token matches.
template <class T>
u64 equal_nibbles(const std::byte* at, T id) {
  const uint8x16_t tokens = load_vector(at);
  uint16x8_t equal;
  if constexpr (sizeof(T) == 1) {
    equal = vreinterpretq_u16_u8(vceqq_u8(tokens, vdupq_n_u8(id)));
  } else if constexpr (sizeof(T) == 2) {
    equal = vceqq_u16(vreinterpretq_u16_u8(tokens), vdupq_n_u16(id));
  } else if constexpr (sizeof(T) == 4) {
    equal = vreinterpretq_u16_u32(vceqq_u32(vreinterpretq_u32_u8(tokens), vdupq_n_u32(id)));
  } else {
    equal = vreinterpretq_u16_u64(vceqq_u64(vreinterpretq_u64_u8(tokens), vdupq_n_u64(id)));
  }
  // NEON has no instruction like x86's movemask. A narrowing shift is the cheapest stand-in.
  return vget_lane_u64(vreinterpret_u64_u8(vshrn_n_u16(equal, 4)), 0);
}

/// Doubles the width of the `Width`-byte values in `half`.
template <u64 Width, bool Signed>
uint8x16_t lengthen(uint8x8_t half) {
  if constexpr (Width == 1) {
    return Signed ? vreinterpretq_u8_s16(vmovl_s8(vreinterpret_s8_u8(half)))
                  : vreinterpretq_u8_u16(vmovl_u8(half));
  } else if constexpr (Width == 2) {
    return Signed ? vreinterpretq_u8_s32(vmovl_s16(vreinterpret_s16_u8(half)))
                  : vreinterpretq_u8_u32(vmovl_u16(vreinterpret_u16_u8(half)));
  } else {
    return Signed ? vreinterpretq_u8_s64(vmovl_s32(vreinterpret_s32_u8(half)))
                  : vreinterpretq_u8_u64(vmovl_u32(vreinterpret_u32_u8(half)));
  }
}

/// Stores a vector of `Width`-byte values as `Out`s.
template <u64 Width, bool Signed, class Out>
void store_widened(uint8x16_t values, Out* out) {
  if constexpr (Width == sizeof(Out)) {
    vst1q_u8(reinterpret_cast<u8*>(out), values);
  } else {
    store_widened<2 * Width, Signed>(lengthen<Width, Signed>(vget_low_u8(values)), out);
    store_widened<2 * Width, Signed>(lengthen<Width, Signed>(vget_high_u8(values)),
                                     out + 8 / Width);
  }
}

// `highest` is inherited from `Scalar`. Every aarch64 CPU has NEON, so the compiler already
// vectorises that loop.
struct Neon : Scalar {
  template <class T>
  static u64 find(const std::byte* tokens, u64 count, u64 id, u32* found) {
    constexpr u64 kStep = 16 / sizeof(T);
    constexpr u64 kBitsEach = 4 * sizeof(T);
    constexpr u64 kFirstBits = kUnlimited / ((u64{1} << kBitsEach) - 1);
    u64 hits = 0;
    u64 i = 0;
    for (; i + kStep <= count; i += kStep) {
      u64 bits = equal_nibbles(tokens + i * sizeof(T), static_cast<T>(id)) & kFirstBits;
      for (; bits != 0; bits &= bits - 1) {
        found[hits++] = static_cast<u32>(i + static_cast<u64>(std::countr_zero(bits)) / kBitsEach);
      }
    }
    return hits + find_from<T>(i, tokens, count, id, found + hits);
  }

  template <class T, class Out>
  static void widen(const std::byte* tokens, u64 count, Out* out) {
    u64 i = 0;
    if constexpr (sizeof(T) <= sizeof(Out)) {
      constexpr u64 kStep = 16 / sizeof(T);
      for (; i + kStep <= count; i += kStep) {
        store_widened<sizeof(T), std::is_signed_v<T>>(load_vector(tokens + i * sizeof(T)), out + i);
      }
    }
    Scalar::widen<T>(tokens + i * sizeof(T), count - i, out + i);
  }
};

}  // namespace

Kernels neon_kernels(TokenType type) { return kernels_of<Neon>(type); }

}  // namespace tokenfeed

#endif
