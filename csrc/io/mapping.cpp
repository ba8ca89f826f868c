#include "io/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

namespace tokenfeed {
namespace {

// Half of Linux's default limit; malloc and CUDA need mappings too.
constexpr u64 kMaxMappings = 32768;
std::atomic<u64> live_mappings = 0;

}  // namespace

std::unique_ptr<Mapping> Mapping::of(const Descriptor& file, u64 size) {
  if (size == 0 || live_mappings >= kMaxMappings) return nullptr;
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.number(), 0);
  if (data == MAP_FAILED) return nullptr;
  ++live_mappings;
  return std::unique_ptr<Mapping>(new Mapping(static_cast<std::byte*>(data), size));
}

Mapping::~Mapping() {
  munmap(data_, size_);
  --live_mappings;
}

void Mapping::will_need(Range bytes) const {
  const u64 first = bytes.begin - bytes.begin % static_cast<u64>(getpagesize());
  madvise(data_ + first, bytes.end - first, MADV_WILLNEED);
}

}  // namespace tokenfeed
