#include <algorithm>
#include <mutex>

#include "formats/shard.h"

namespace tokenfeed {
namespace {

class CopiedBoundaries final : public StoredBoundaries {
 public:
  CopiedBoundaries(const StoredBoundaries& stored, Range tokens)
      : stored_(stored), tokens_(tokens) {}

  /// The first call reads them.
  const std::vector<u64>& starts() const {
    const std::lock_guard lock(mutex_);
    if (!starts_) {
      std::vector<u64> all;
      stored_.find_starts(tokens_, 0, all);
      starts_ = std::move(all);
    }
    return *starts_;
  }

  void find_starts(Range tokens, u64 base, std::vector<u64>& found) const override {
    const std::vector<u64>& all = starts();
    auto start = std::ranges::lower_bound(all, tokens.begin);
    for (; start != all.end() && *start < tokens.end; ++start) found.push_back(base + *start);
  }

 private:
  const StoredBoundaries& stored_;
  Range tokens_;
  mutable std::mutex mutex_;
  mutable std::optional<std::vector<u64>> starts_;
};

}  // namespace

// A saved scan for the delimiter is left out, as scanning the copy is quicker than reading it.
Shard excerpt_of(const Shard& shard, Range tokens, Reads reads) {
  const Layout& layout = shard.layout;
  Shard excerpt{.file = shard.file,
                .format = shard.format,
                .layout = {layout.type, layout.data_offset, layout.num_tokens},
                .readable = tokens};
  if (reads.ids || (reads.boundaries && layout.boundaries == nullptr)) {
    excerpt.file = shard.file->excerpt(shard.bytes_of(tokens));
  }
  if (layout.boundaries != nullptr) {
    auto boundaries = std::make_unique<CopiedBoundaries>(*layout.boundaries, tokens);
    if (reads.boundaries) boundaries->starts();
    excerpt.layout.boundaries = std::move(boundaries);
  }
  if (shard.weights != nullptr) excerpt.weights = shard.weights->excerpt(tokens);
  if (shard.pairs != nullptr) excerpt.pairs = shard.pairs->excerpt(tokens);
  return excerpt;
}

}  // namespace tokenfeed
