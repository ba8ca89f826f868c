#include "io/memory.h"

#include <sys/mman.h>

#include <new>

namespace tokenfeed {
namespace {

// From this size on, memory comes straight from the kernel and goes back to it. In malloc's heap,
// blocks that come and go leave gaps, which in a long run take as much room as the blocks do.
constexpr u64 kLeastMapped = 128 << 10;
constexpr u64 kHugePage = 2 << 20;
constexpr std::align_val_t kAlignment{256};

bool wants_huge_pages(u64 size) { return size >= 2 * kHugePage; }

/// It leaves room to start at the edge of a huge page. Pages that are never touched cost nothing.
u64 mapped_size(u64 size) { return wants_huge_pages(size) ? size + kHugePage : size; }

}  // namespace

Memory::Memory(u64 size) : size_(size) {
  if (size < kLeastMapped) {
    data_ = static_cast<std::byte*>(operator new(size, kAlignment));
    return;
  }
  mapped_ =
      mmap(nullptr, mapped_size(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(mapped_);
  if (wants_huge_pages(size)) {
    data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<u64>(mapped_), kHugePage));
    madvise(data_, size - size % kHugePage, MADV_HUGEPAGE);
  }
}

Memory::~Memory() {
  if (mapped_ != nullptr) {
    munmap(mapped_, mapped_size(size_));
  } else {
    operator delete(data_, kAlignment);
  }
}

}  // namespace tokenfeed
