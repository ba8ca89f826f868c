#include "corpus/exclusions.h"

namespace tokenfeed {

Exclusions::Exclusions(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  for (const Range& range : ranges) {
    if (!ranges_.empty() && range.begin <= ranges_.back().end) {
      ranges_.back().end = std::max(ranges_.back().end, range.end);
    } else if (range.size() > 0) {
      ranges_.push_back(range);
    }
  }
  const u64 end = ranges_.empty() ? 0 : ranges_.back().end;
  ranges_.push_back({kUnlimited, kUnlimited});
  bucket_bits_ = static_cast<u64>(std::bit_width(end / ranges_.size()));
  for (u64 bucket = 0, first = 0; bucket < (end >> bucket_bits_) + 2; ++bucket) {
    while (ranges_[first].end <= bucket << bucket_bits_) ++first;
    firsts_.push_back(first);
  }
}

}  // namespace tokenfeed
