#pragma once

#include <memory>
#include <vector>

#include "base/job.h"
#include "corpus/boundaries.h"
#include "corpus/corpus.h"
#include "formats/shard.h"

namespace tokenfeed {

/// Parts of a corpus on their way into memory, so that their rows need no further reads. They are
/// fetched in the background, all at once, from when this object is made until it is destroyed.
///
/// Parts that lie close together are merged into one read. A part of a file that can't stall is not
/// copied; the kernel is told that it will be needed.
class Excerpt {
 public:
  Excerpt(const Corpus& corpus, std::vector<Range> tokens, Reads reads) : corpus_(corpus) {
    std::ranges::sort(tokens, {}, &Range::begin);
    for (u64 i = 0; i < tokens.size();) {
      Range merged = tokens[i];
      while (++i < tokens.size() && tokens[i].begin <= merged.end + kLongestGap) {
        merged.end = std::max(merged.end, tokens[i].end);
      }
      if (reads.boundaries) merged.begin -= std::min(merged.begin, look_back(corpus));
      // The token after a part is the target of its last.
      fetch({merged.begin, std::min(merged.end + 1, corpus.size())}, reads);
    }
  }

  /// The bytes of its tokens, but at least 64 KiB for each read. So a limit on the bytes that are
  /// fetched ahead also limits the reads.
  u64 bytes() const { return bytes_; }

  /// Waits for the copies. The result is the same corpus, but reads those parts from memory; it is
  /// null if nothing was copied. Call it once.
  std::shared_ptr<const Corpus> take() {
    if (parts_.empty()) return nullptr;
    for (u64 i = parts_.size(); i > 1; --i) parts_[i - 1].job.hurry();
    std::vector<Shard> copies;
    std::vector<u64> ends;
    for (Part& part : parts_) {
      part.job.wait();
      copies.push_back(std::move(*part.copy));
      ends.push_back(part.end);
    }
    return std::make_shared<const Corpus>(corpus_.with_copies(std::move(copies), std::move(ends)));
  }

 private:
  /// So many needless tokens cost less than another read.
  static constexpr u64 kLongestGap = 2048;
  static constexpr u64 kFewestBytes = 64 << 10;

  struct Part {
    u64 end;  ///< In the corpus.
    std::shared_ptr<Shard> copy;
    Job job;
  };

  void fetch(Range tokens, Reads reads) {
    corpus_.for_each_extent<Look::kAsListed>(tokens, [&](const Extent& extent) {
      const Range part{extent.position, extent.position + extent.tokens.size()};
      if (!extent.shard.may_stall) return corpus_.will_need(part);
      const auto copy = std::make_shared<Shard>();
      Job job([corpus = corpus_, copy, first = part.begin, own = extent.tokens, reads] {
        verified([&] { *copy = excerpt_of(corpus.locate(first).shard, own, reads); });
      });
      parts_.push_back({part.end, copy, std::move(job)});
      bytes_ += std::max(part.size() * corpus_.type().width, kFewestBytes);
    });
  }

  Corpus corpus_;
  std::vector<Part> parts_;
  u64 bytes_ = 0;
};

}  // namespace tokenfeed
