// Compares every SIMD path with the scalar one, at each alignment and tail length. Input ends at an
// unreadable page or a few bytes before it, and output is followed by values that must not change.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <random>
#include <vector>

#include "simd/kernels.h"

using namespace tokenfeed;

namespace {

constexpr u64 kLongest = 200;
constexpr u64 kAlignments = 64;

template <class Out>
std::vector<Out> widened(const Kernels& kernels, const std::byte* tokens, u64 count, u64 shift) {
  std::vector<Out> out(kLongest + 32, 77);
  kernels.widen(tokens, count, out.data() + shift);
  return out;
}

std::vector<u32> found(const Kernels& kernels, const std::byte* tokens, u64 count, u64 id) {
  std::vector<u32> places(kLongest + 1, 77);
  places.back() = static_cast<u32>(kernels.find(tokens, count, id, places.data()));
  return places;
}

bool agree(const Kernels& a, const Kernels& b, const std::byte* at, u64 count, u64 id, u64 shift) {
  return found(a, at, count, id) == found(b, at, count, id) &&
         a.highest(at, count) == b.highest(at, count) &&
         widened<i32>(a, at, count, shift) == widened<i32>(b, at, count, shift) &&
         widened<i64>(a, at, count, shift) == widened<i64>(b, at, count, shift);
}

u64 count_failures(const SimdPath& path, TokenType type, std::byte* end) {
  const Kernels tested = path.kernels(type);
  const Kernels scalar = available_simd_paths().back().kernels(type);
  std::mt19937_64 random(0);
  u64 failures = 0;
  for (u64 gap = 0; gap < kAlignments; ++gap) {
    for (u64 count = 0; count <= kLongest; ++count) {
      std::byte* const tokens = end - gap - count * type.width;
      const u64 id = random() & type.max_id();
      for (u64 i = 0; i < count; ++i) {
        // Hits, misses by one bit, and anything else.
        const u64 choices[] = {id, id ^ u64{1} << random() % (8 * type.width), random()};
        std::memcpy(tokens + i * type.width, &choices[random() % 3], type.width);
      }
      failures += !agree(tested, scalar, tokens, count, id, random() % 8);
    }
  }
  return failures;
}

}  // namespace

int main() {
  const auto page = static_cast<u64>(getpagesize());
  void* const pages = mmap(nullptr, 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages, page, PROT_READ | PROT_WRITE) != 0) return 2;
  for (const SimdPath& path : available_simd_paths()) {
    u64 failures = 0;
    for (const u64 width : {1u, 2u, 4u, 8u}) {
      for (const bool is_signed : {false, true}) {
        failures += count_failures(path, {width, is_signed}, static_cast<std::byte*>(pages) + page);
      }
    }
    std::printf("%s: %lu failures\n", std::string(path.name).c_str(), failures);
  }
}
