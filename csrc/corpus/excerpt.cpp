#include "corpus/excerpt.h"

#include "corpus/boundaries.h"

namespace tokenfeed {
namespace {

constexpr u64 kLongestGap = 2048;  ///< So many needless tokens cost less than another read.
constexpr u64 kFewestBytes = 64 << 10;

}  // namespace

Excerpt::Excerpt(const Corpus& corpus, std::vector<Range> tokens, Reads reads) : corpus_(corpus) {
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

void Excerpt::fetch(Range tokens, Reads reads) {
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

std::shared_ptr<const Corpus> Excerpt::take() {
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

}  // namespace tokenfeed
