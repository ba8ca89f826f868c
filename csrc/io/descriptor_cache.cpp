#include "io/descriptor_cache.h"

#include <pthread.h>
#include <sys/resource.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <system_error>
#include <unordered_map>

#include "base/thread.h"

namespace tokenfeed {
namespace {

using Entries = std::list<std::pair<const void*, std::shared_ptr<const Descriptor>>>;

/// No file is closed while `mutex` is held, as a stalled mount would then stop all other readers.
struct Cache {
  std::mutex mutex;
  Entries recent;
  std::unordered_map<const void*, Entries::iterator> places;
  Entries forgotten;
  bool is_closing = false;  ///< Whether a thread is running `close_forgotten`.
};

// The cache is never destroyed, as a worker may still be reading when the process exits.
Cache& cache = *new Cache;
[[maybe_unused]] const int guards_cache =
    pthread_atfork([] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); },
                   [] {
                     cache.is_closing = false;
                     cache.mutex.unlock();
                   });

void close_forgotten() {
  while (true) {
    Entries closing;
    const std::lock_guard lock(cache.mutex);
    closing.swap(cache.forgotten);
    cache.is_closing = !closing.empty();
    if (closing.empty()) return;
  }
}

}  // namespace

std::shared_ptr<const Descriptor> cached_descriptor(const void* owner) {
  const std::lock_guard lock(cache.mutex);
  const auto found = cache.places.find(owner);
  if (found == cache.places.end()) return nullptr;
  cache.recent.splice(cache.recent.begin(), cache.recent, found->second);
  return found->second->second;
}

void cache_descriptor(const void* owner, std::shared_ptr<const Descriptor> descriptor) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const u64 capacity = std::clamp<u64>(limit.rlim_cur / 4, 1, 4096);
  Entries closing;
  const std::lock_guard lock(cache.mutex);
  if (cache.places.contains(owner)) return;
  cache.recent.emplace_front(owner, std::move(descriptor));
  cache.places[owner] = cache.recent.begin();
  while (cache.recent.size() > capacity) {
    cache.places.erase(cache.recent.back().first);
    closing.splice(closing.end(), cache.recent, std::prev(cache.recent.end()));
  }
}

void forget_descriptor(const void* owner) try {
  const std::lock_guard lock(cache.mutex);
  const auto place = cache.places.extract(owner);
  if (!place) return;
  cache.forgotten.splice(cache.forgotten.end(), cache.recent, place.mapped());
  if (!cache.is_closing) start_thread("tokenfeed-close", close_forgotten).detach();
  cache.is_closing = true;
} catch (const std::system_error&) {
  // No thread could be started. The file stays open until a later call can start one.
}

}  // namespace tokenfeed
