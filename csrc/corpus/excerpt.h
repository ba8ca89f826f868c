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
  Excerpt(const Corpus& corpus, const std::vector<Range>& tokens, Reads reads) : corpus_(corpus) {
    const Corpus base = corpus.base();
    const bool is_selection = corpus.selection() != nullptr;
    std::vector<Range> parts;
    for (const Range& each : tokens) {
      // The token after a part is the target of its last.
      corpus.for_each_in_base({each.begin, std::min(each.end + 1, corpus.size())},
                              [&](Range part) { parts.push_back(part); });
    }
    std::ranges::sort(parts, {}, &Range::begin);
    for (u64 i = 0; i < parts.size();) {
      Range merged = parts[i];
      for (u64 wanted = merged.size(); ++i < parts.size();) {
        const Range more{merged.begin, std::max(merged.end, parts[i].end)};
        wanted += more.end - std::max(merged.end, parts[i].begin);
        const bool is_worth_it = is_selection && more.size() <= kMostWaste * wanted;
        if (parts[i].begin > merged.end + (is_worth_it ? kLongestSelectedGap : kLongestGap)) break;
        merged = more;
      }
      if (reads.boundaries) merged.begin -= std::min(merged.begin, look_back(corpus));
      // `confirm_indexed_edge` reads the token after an extract.
      fetch(base, {merged.begin, std::min(merged.end + is_selection, base.size())}, reads);
    }
  }

  /// About how many tokens an excerpt of so many consecutive ones holds, at most.
  static u64 tokens_held(const Corpus& corpus, u64 tokens) {
    const Selection* const selection = corpus.selection();
    if (selection == nullptr) return tokens;
    const u128 gaps = u128{tokens} * selection->size() / corpus.size() * kLongestGap;
    const u128 spread = u128{tokens} * corpus.range().size() / corpus.size();
    return static_cast<u64>(std::max<u128>(tokens, std::min(spread, kMostWaste * tokens + gaps)));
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
  /// A selection would take a read for every few documents. So it reads across longer gaps, while
  /// that takes at most `kMostWaste` times the tokens that are wanted.
  static constexpr u64 kLongestSelectedGap = 1 << 16;
  static constexpr u64 kMostWaste = 4;
  static constexpr u64 kFewestBytes = 64 << 10;

  struct Part {
    u64 end;  ///< In the corpus's base.
    std::shared_ptr<Shard> copy;
    Job job;
  };

  void fetch(const Corpus& base, Range tokens, Reads reads) {
    base.for_each_extent<Look::kAsListed>(tokens, [&](const Extent& extent) {
      const Range part{extent.position, extent.position + extent.tokens.size()};
      if (!extent.shard.may_stall) return base.will_need(part);
      const auto copy = std::make_shared<Shard>();
      Job job([base, copy, first = part.begin, own = extent.tokens, reads] {
        verified([&] { *copy = excerpt_of(base.locate(first).shard, own, reads); });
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
