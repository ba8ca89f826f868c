#include "formats/excerpt.h"

#include <algorithm>
#include <mutex>

namespace tokenfeed {
namespace {

class CopiedBoundaries final : public StoredBoundaries {
 public:
  CopiedBoundaries(const StoredBoundaries& stored, Range tokens)
      : stored_(stored), tokens_(tokens) {}

  void find_starts(Range tokens, u64 base, std::vector<u64>& starts) const override {
    const std::lock_guard lock(mutex_);
    if (!starts_) {
      std::vector<u64> all;
      stored_.find_starts(tokens_, 0, all);
      starts_ = std::move(all);
    }
    auto start = std::ranges::lower_bound(*starts_, tokens.begin);
    for (; start != starts_->end() && *start < tokens.end; ++start) starts.push_back(base + *start);
  }

 private:
  const StoredBoundaries& stored_;
  Range tokens_;
  mutable std::mutex mutex_;
  mutable std::optional<std::vector<u64>> starts_;
};

}  // namespace

// A saved scan for the delimiter is left out, as scanning the copy is quicker than reading it.
Shard excerpt_of(const Shard& shard, Range tokens) {
  const Layout& layout = shard.layout;
  Shard excerpt{shard.file->excerpt(shard.bytes_of(tokens)), shard.format,
                Layout{layout.type, layout.data_offset, layout.num_tokens}};
  if (layout.boundaries != nullptr) {
    excerpt.layout.boundaries = std::make_unique<CopiedBoundaries>(*layout.boundaries, tokens);
  }
  if (shard.weights != nullptr) excerpt.weights = shard.weights->excerpt(tokens);
  return excerpt;
}

}  // namespace tokenfeed
