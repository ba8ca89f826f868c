#include "simd/kernels.h"

#include <array>
#include <cstdlib>
#include <numeric>
#include <string>

#include "base/error.h"
#include "simd/scalar.h"

namespace tokenfeed {
namespace {

const SimdPath& choose_path() {
  const char* wanted = std::getenv("TOKENFEED_SIMD");
  if (wanted == nullptr || *wanted == '\0') return available_simd_paths().front();
  std::string names;
  for (const SimdPath& path : available_simd_paths()) {
    if (path.name == wanted) return path;
    names += message(names.empty() ? "" : " or ", path.name);
  }
  throw ConfigError("TOKENFEED_SIMD is '", wanted, "', but this CPU can run ", names,
                    ". Name one of those, or unset it.");
}

}  // namespace

std::span<const SimdPath> available_simd_paths() {
  static constexpr SimdPath kPaths[] = {
#if defined(__x86_64__)
      {"avx2", avx2_kernels},
#elif defined(__aarch64__)
      {"neon", neon_kernels},
#endif
      {"scalar", kernels_of<Scalar>}};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2")) return std::span(kPaths).last(1);
#endif
  return kPaths;
}

const SimdPath& simd_path() {
  static const SimdPath& path = choose_path();
  return path;
}

// It counts by widening a table of the numbers from 0 with the SIMD kernel. That is
// quicker than a plain loop, which is compiled for the oldest CPUs.
template <class Out>
void count_from(u64 first, Out* out, u64 count) {
  static constexpr auto kRamp = [] {
    std::array<u16, 8192> ramp{};
    std::iota(ramp.begin(), ramp.end(), u16{0});
    return ramp;
  }();
  static const Kernels kernels = simd_path().kernels({2});
  const u64 start = std::min(first, kRamp.size());
  const u64 tabled = std::min(count, kRamp.size() - start);
  kernels.widen(reinterpret_cast<const std::byte*>(kRamp.data() + start), tabled, out);
  std::iota(out + tabled, out + count, static_cast<Out>(first + tabled));
}

template void count_from(u64, i32*, u64);
template void count_from(u64, i64*, u64);

}  // namespace tokenfeed
