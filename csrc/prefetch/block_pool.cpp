#include "prefetch/block_pool.h"

#include <new>

namespace tokenfeed {
namespace {

constexpr std::align_val_t kAlignment{256};

}  // namespace

BlockPool::BlockPool(u64 block_bytes, u64 most_kept)
    : block_bytes_(block_bytes), most_kept_(most_kept) {
  idle_.reserve(most_kept);  // So that returning a block never throws.
}

BlockPool::Block BlockPool::take() {
  std::byte* block = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    block = idle_.back();
    idle_.pop_back();
  }
  if (block == nullptr) block = static_cast<std::byte*>(operator new(block_bytes_, kAlignment));
  return Block(block, Return{shared_from_this()});
}

void BlockPool::close() {
  if (process_.is_inherited()) return;
  const std::lock_guard lock(mutex_);
  for (std::byte* block : idle_) operator delete(block, kAlignment);
  idle_.clear();
  most_kept_ = 0;
}

void BlockPool::Return::operator()(std::byte* block) const {
  if (pool == nullptr) return;
  if (!pool->process_.is_inherited()) {
    const std::lock_guard lock(pool->mutex_);
    if (pool->idle_.size() < pool->most_kept_) return pool->idle_.push_back(block);
  }
  operator delete(block, kAlignment);
}

}  // namespace tokenfeed
