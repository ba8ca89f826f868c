#include "io/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

namespace tokenfeed {

std::unique_ptr<Mapping> Mapping::of(const Descriptor& file, u64 size) {
  GuardedRange* const guard = size == 0 ? nullptr : reserve_guard();
  if (guard == nullptr) return nullptr;
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.number(), 0);
  if (data == MAP_FAILED) {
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
}

void Mapping::will_need(Range bytes) const {
  const u64 first = bytes.begin - bytes.begin % static_cast<u64>(getpagesize());
  madvise(data_ + first, bytes.end - first, MADV_WILLNEED);
}

}  // namespace tokenfeed
