#include "io/mapping.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace tokenfeed {
namespace {

// The kernel keeps 4 KiB of page tables for each 2 MiB of a mapping that has been touched, and
// never swaps them out. So this limit holds them to 256 MiB.
constexpr u64 kMostMappedBytes = u64{128} << 30;

std::atomic<u64> mapped_bytes = 0;

/// Adds `size` to `mapped_bytes`, unless that would be too much.
bool reserve_bytes(u64 size) {
  // Mappings count against `ulimit -v`, and the model needs most of that.
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &limit);
  const u64 most = std::min<u64>(kMostMappedBytes, limit.rlim_cur / 8);
  for (u64 before = mapped_bytes; before + size <= most;) {
    if (mapped_bytes.compare_exchange_weak(before, before + size)) return true;
  }
  return false;
}

}  // namespace

std::unique_ptr<Mapping> Mapping::of(const Descriptor& file, u64 size) {
  GuardedRange* const guard = size == 0 ? nullptr : reserve_guard();
  if (guard == nullptr) return nullptr;
  const bool fits = reserve_bytes(size);
  void* data = fits ? mmap(nullptr, size, PROT_READ, MAP_SHARED, file.number(), 0) : MAP_FAILED;
  if (data == MAP_FAILED) {
    if (fits) mapped_bytes -= size;
    release_guard(guard);
    return nullptr;
  }
  guard->size = size;
  guard->begin = static_cast<std::byte*>(data);
  return std::unique_ptr<Mapping>(new Mapping(static_cast<std::byte*>(data), size, guard));
}

Mapping::~Mapping() {
  release_guard(guard_);
  munmap(data_, size_);
  mapped_bytes -= size_;
}

void Mapping::will_need(Range bytes) const {
  const u64 first = bytes.begin - bytes.begin % static_cast<u64>(getpagesize());
  madvise(data_ + first, bytes.end - first, MADV_WILLNEED);
}

}  // namespace tokenfeed
