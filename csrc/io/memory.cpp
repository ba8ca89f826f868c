#include "io/memory.h"

#include <sys/mman.h>

#include <new>

namespace tokenfeed {
namespace {

constexpr u64 kHugePage = 2 << 20;

std::align_val_t alignment_for(u64 size) {
  return std::align_val_t{size >= 2 * kHugePage ? kHugePage : 256};
}

}  // namespace

Memory::Memory(u64 size)
    : size_(size), data_(static_cast<std::byte*>(operator new(size, alignment_for(size)))) {
  if (size >= 2 * kHugePage) madvise(data_, size - size % kHugePage, MADV_HUGEPAGE);
}

Memory::~Memory() { operator delete(data_, alignment_for(size_)); }

}  // namespace tokenfeed
