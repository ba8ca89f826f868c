#if defined(__x86_64__)

#include <immintrin.h>

#include "simd/kernels.h"
#include "simd/scalar.h"

// AVX2 is enabled for each function by an attribute, and not for the file by -mavx2. With that
// flag, the linker could keep this file's AVX2 copy of a shared inline function, and code that runs
// on older CPUs would call it.
#define AVX2 [[gnu::target("avx2")]]

namespace tokenfeed {
namespace {

// How far ahead to prefetch. The CPU's own prefetcher stops at the edge of every page.
constexpr u64 kBytesAhead = 2048;

/// Compares the tokens in the 32 bytes at `at` with `id`. The result has one bit for each byte,
/// which is set if that byte's token matches.
template <class T>
AVX2 u64 equal_bytes(const std::byte* at, u64 id) {
  const __m256i tokens = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
  __m256i equal;
  if constexpr (sizeof(T) == 1) {
    equal = _mm256_cmpeq_epi8(tokens, _mm256_set1_epi8(static_cast<char>(id)));
  } else if constexpr (sizeof(T) == 2) {
    equal = _mm256_cmpeq_epi16(tokens, _mm256_set1_epi16(static_cast<short>(id)));
  } else if constexpr (sizeof(T) == 4) {
    equal = _mm256_cmpeq_epi32(tokens, _mm256_set1_epi32(static_cast<int>(id)));
  } else {
    equal = _mm256_cmpeq_epi64(tokens, _mm256_set1_epi64x(static_cast<long long>(id)));
  }
  return static_cast<u32>(_mm256_movemask_epi8(equal));
}

/// Loads as many tokens from `at` as fill one vector of `Out`, and widens them to `Out`.
template <class T, class Out>
AVX2 __m256i extend(const std::byte* at) {
  constexpr u64 kBytes = 32 / sizeof(Out) * sizeof(T);
  const __m128i in = kBytes == 4   ? _mm_cvtsi32_si128(load<i32>(at))
                     : kBytes == 8 ? _mm_cvtsi64_si128(load<i64>(at))
                                   : _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
  constexpr bool kSigned = std::is_signed_v<T>;
  if constexpr (sizeof(Out) == 4 && sizeof(T) == 1) {
    return kSigned ? _mm256_cvtepi8_epi32(in) : _mm256_cvtepu8_epi32(in);
  } else if constexpr (sizeof(Out) == 4) {
    return kSigned ? _mm256_cvtepi16_epi32(in) : _mm256_cvtepu16_epi32(in);
  } else if constexpr (sizeof(T) == 1) {
    return kSigned ? _mm256_cvtepi8_epi64(in) : _mm256_cvtepu8_epi64(in);
  } else if constexpr (sizeof(T) == 2) {
    return kSigned ? _mm256_cvtepi16_epi64(in) : _mm256_cvtepu16_epi64(in);
  } else {
    return kSigned ? _mm256_cvtepi32_epi64(in) : _mm256_cvtepu32_epi64(in);
  }
}

template <class T, class Out>
AVX2 void store(const std::byte* tokens, u64 at, Out* out) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at),
                      extend<T, Out>(tokens + at * sizeof(T)));
}

struct Avx2 {
  template <class T>
  AVX2 static u64 find(const std::byte* tokens, u64 count, u64 id, u32* found) {
    constexpr u64 kStep = 64 / sizeof(T);
    // Keeps one bit for each token, that of its first byte: 0b...0101 for uint16.
    constexpr u64 kFirstBytes = kUnlimited / ((u64{1} << sizeof(T)) - 1);
    u64 hits = 0;
    u64 i = 0;
    for (; i + kStep <= count; i += kStep) {
      const std::byte* at = tokens + i * sizeof(T);
      __builtin_prefetch(at + kBytesAhead);
      u64 bits = (equal_bytes<T>(at, id) | equal_bytes<T>(at + 32, id) << 32) & kFirstBytes;
      for (; bits != 0; bits &= bits - 1) {
        found[hits++] = static_cast<u32>(i + static_cast<u64>(std::countr_zero(bits)) / sizeof(T));
      }
    }
    return hits + Scalar::find_from<T>(i, tokens, count, id, found + hits);
  }

  // The scalar loop is inlined into this AVX2 function, where the compiler vectorises it.
  template <class T>
  AVX2 static u64 highest(const std::byte* tokens, u64 count) {
    return Scalar::highest<T>(tokens, count);
  }

  template <class T, class Out>
  AVX2 static void widen(const std::byte* tokens, u64 count, Out* out) {
    u64 i = 0;
    if constexpr (sizeof(T) < sizeof(Out)) {
      constexpr u64 kStep = 32 / sizeof(Out);
      constexpr u64 kLine = 64 / sizeof(T);
      for (; i + kLine <= count; i += kLine) {
        __builtin_prefetch(tokens + i * sizeof(T) + 2 * kBytesAhead, 0, 2);
#pragma GCC unroll 16
        for (u64 at = 0; at < kLine; at += kStep) store<T>(tokens, i + at, out);
      }
      for (; i + kStep <= count; i += kStep) store<T>(tokens, i, out);
    }
    Scalar::widen<T>(tokens + i * sizeof(T), count - i, out + i);
  }
};

}  // namespace

Kernels avx2_kernels(TokenType type) { return kernels_of<Avx2>(type); }

}  // namespace tokenfeed

#endif
