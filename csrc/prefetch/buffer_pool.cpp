#include "prefetch/buffer_pool.h"

#include <algorithm>
#include <new>

namespace tokenfeed {
namespace {

constexpr std::align_val_t kAlignment{256};
constexpr u64 kFitsInOwnCache = 1 << 20;

}  // namespace

BufferPool::BufferPool(u64 buffer_bytes, u64 most_kept)
    : buffer_bytes_(buffer_bytes), most_kept_(most_kept) {
  idle_.reserve(most_kept);  // So that returning a buffer never throws.
}

BufferPool::Buffer BufferPool::take() {
  // Larger buffers lie in the cache that all CPUs share, so for them all threads count as one.
  const std::thread::id self =
      buffer_bytes_ <= kFitsInOwnCache ? std::this_thread::get_id() : std::thread::id();
  std::byte* buffer = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    const auto own = std::find_if(idle_.rbegin(), idle_.rend(),
                                  [&](const Idle& each) { return each.filler == self; });
    const auto chosen = own == idle_.rend() ? idle_.begin() : std::prev(own.base());
    buffer = chosen->buffer;
    idle_.erase(chosen);
  }
  if (buffer == nullptr) buffer = static_cast<std::byte*>(operator new(buffer_bytes_, kAlignment));
  return Buffer(buffer, Return{shared_from_this(), self});
}

void BufferPool::close() {
  if (process_.is_inherited()) return;
  const std::lock_guard lock(mutex_);
  for (const Idle& each : idle_) operator delete(each.buffer, kAlignment);
  idle_.clear();
  most_kept_ = 0;
}

void BufferPool::Return::operator()(std::byte* buffer) const {
  if (pool == nullptr) return;
  if (!pool->process_.is_inherited()) {
    const std::lock_guard lock(pool->mutex_);
    if (pool->idle_.size() < pool->most_kept_) return pool->idle_.push_back({buffer, filler});
  }
  operator delete(buffer, kAlignment);
}

}  // namespace tokenfeed
