#include "io/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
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

constexpr u64 kStep = 16 << 10;  ///< Small sizes are rounded up to this, so that more agree.
constexpr u64 kLeastRecycled = 8 * kStep;
constexpr u64 kMostSpareBytes = 64 << 20;

using Spares = std::multimap<u64, std::unique_ptr<Memory>>;

struct Stock {
  std::mutex mutex;
  Spares spares;
  u64 spare_bytes = 0;
  u64 in_use = 0;
};

// It is never destroyed, as a thread may still be reading when the process exits.
Stock& stock = *new Stock;
[[maybe_unused]] const int guards_stock = pthread_atfork(
    [] { stock.mutex.lock(); }, [] { stock.mutex.unlock(); }, [] { stock.mutex.unlock(); });

void give_back(Memory* given) {
  std::unique_ptr<Memory> memory(given);
  Spares freed;  // After the lock.
  const std::lock_guard lock(stock.mutex);
  if (--stock.in_use == 0) {
    freed.swap(stock.spares);
    stock.spare_bytes = 0;
  } else if (const u64 size = memory->size(); stock.spare_bytes + size <= kMostSpareBytes) {
    stock.spares.emplace(size, std::move(memory));
    stock.spare_bytes += size;
  }
}

/// Null if none has this size. As many bytes of others are then freed, so that the spares never add
/// to the most that was in use.
std::unique_ptr<Memory> take_spare(u64 size) {
  Spares freed;  // After the lock.
  const std::lock_guard lock(stock.mutex);
  if (auto found = stock.spares.extract(size)) {
    stock.spare_bytes -= size;
    return std::move(found.mapped());
  }
  for (const u64 before = stock.spare_bytes;
       before - stock.spare_bytes < size && !stock.spares.empty();) {
    stock.spare_bytes -= freed.insert(stock.spares.extract(stock.spares.begin()))->first;
  }
  return nullptr;
}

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

std::shared_ptr<Memory> recycled_memory(u64 size) {
  if (size < kLeastRecycled) return std::make_shared<Memory>(size);
  size = round_up(size, size < 2 * kHugePage ? kStep : kHugePage);
  std::unique_ptr<Memory> memory = take_spare(size);
  if (memory == nullptr) memory = std::make_unique<Memory>(size);
  {
    const std::lock_guard lock(stock.mutex);
    ++stock.in_use;
  }
  return {memory.release(), give_back};
}

}  // namespace tokenfeed
