#include "simd/copy.h"

#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace tokenfeed {
namespace {

constexpr u64 kCacheLine = 64;
constexpr u64 kLinesAhead = 64;

/// Prefetches the sources of some moves, a line at a time, as the CPU can't guess where they lie.
class Scout {
 public:
  explicit Scout(std::span<const Move> moves) : moves_(moves) {}

  void step() {
    if (at_ >= end_) {
      if (moves_.empty()) return;
      at_ = moves_[0].from;
      end_ = at_ + moves_[0].size;
      moves_ = moves_.subspan(1);
    }
    __builtin_prefetch(at_, 0, 2);
    at_ += kCacheLine;
  }

 private:
  std::span<const Move> moves_;
  const std::byte *at_ = nullptr, *end_ = nullptr;
};

// An ordinary store first reads its line from memory, and a streaming one doesn't. Every x86-64 CPU
// has these instructions.
void copy_line(std::byte* to, const std::byte* from) {
#if defined(__x86_64__)
  for (u64 i = 0; i < kCacheLine; i += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
  }
#else
  std::memcpy(to, from, kCacheLine);
#endif
}

}  // namespace

void copy_for_later(std::span<const Move> moves) {
  if (moves.empty()) return;
  // Looking up a page may take as long as copying a row, but the CPU can look up several at once.
  for (const Move& move : moves) {
    __builtin_prefetch(move.from, 0, 2);
    __builtin_prefetch(move.from + move.size - 1, 0, 2);
  }
  Scout scout(moves);
  for (u64 i = 0; i < kLinesAhead; ++i) scout.step();
  for (const auto [from, to, size] : moves) {
    u64 at = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % kCacheLine);
    std::memcpy(to, from, at);
    for (; at + kCacheLine <= size; at += kCacheLine) {
      scout.step();
      copy_line(to + at, from + at);
    }
    std::memcpy(to + at, from + at, size - at);
    scout.step();
    scout.step();
  }
#if defined(__x86_64__)
  _mm_sfence();  // Without it, another thread might not see the streaming stores.
#endif
}

}  // namespace tokenfeed
