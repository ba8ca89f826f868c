#include "io/recycling.h"

#include <pthread.h>

#include <map>
#include <mutex>

namespace tokenfeed {
namespace {

constexpr u64 kStep = 16 << 10;  ///< Sizes are rounded up to this, so that more of them agree.
constexpr u64 kSmallest = 8 * kStep;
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

}  // namespace

std::shared_ptr<Memory> recycled_memory(u64 size) {
  if (size < kSmallest) return std::make_shared<Memory>(size);
  size = round_up(size, kStep);
  std::unique_ptr<Memory> memory;
  if (const std::lock_guard lock(stock.mutex); !stock.spares.empty()) {
    // If none has this size, another is dropped, so that spares don't add to the memory in use.
    const auto found = stock.spares.find(size);
    memory = std::move(
        stock.spares.extract(found != stock.spares.end() ? found : stock.spares.begin()).mapped());
    stock.spare_bytes -= memory->size();
  }
  if (memory == nullptr || memory->size() != size) memory = std::make_unique<Memory>(size);
  {
    const std::lock_guard lock(stock.mutex);
    ++stock.in_use;
  }
  return {memory.release(), give_back};
}

}  // namespace tokenfeed
