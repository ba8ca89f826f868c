#include "prefetch/buffer_pool.h"

#include <new>

namespace tokenfeed {
namespace {

constexpr std::align_val_t kBufferAlignment{256};

}  // namespace

BufferPool::BufferPool(u64 buffer_bytes, u64 most_kept)
    : buffer_bytes_(buffer_bytes), most_kept_(most_kept) {
  idle_.reserve(most_kept);  // So that returning a buffer never throws.
}

BufferPool::Buffer BufferPool::take() {
  std::byte* buffer = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    buffer = idle_.back();
    idle_.pop_back();
  }
  if (buffer == nullptr)
    buffer = static_cast<std::byte*>(operator new(buffer_bytes_, kBufferAlignment));
  return Buffer(buffer, Return{shared_from_this()});
}

void BufferPool::close() {
  if (process_.is_inherited()) return;
  const std::lock_guard lock(mutex_);
  for (std::byte* each : idle_) operator delete(each, kBufferAlignment);
  idle_.clear();
  most_kept_ = 0;
}

void BufferPool::Return::operator()(std::byte* buffer) const {
  if (pool == nullptr) return;
  if (!pool->process_.is_inherited()) {
    const std::lock_guard lock(pool->mutex_);
    if (pool->idle_.size() < pool->most_kept_) return pool->idle_.push_back(buffer);
  }
  operator delete(buffer, kBufferAlignment);
}

}  // namespace tokenfeed
