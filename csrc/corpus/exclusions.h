#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

/// The ranges of tokens that `Corpus.without` has turned into padding.
///
/// Every piece of every row is looked up here, and a binary search over a million ranges would take
/// longer than copying the piece. So the positions are cut into about as many equal buckets as
/// there are ranges, and a look-up searches one bucket.
class Exclusions {
 public:
  /// `ranges` may be in any order, and may overlap.
  explicit Exclusions(std::vector<Range> ranges) {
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

  /// In order. None is empty, and no two touch.
  std::span<const Range> ranges() const { return std::span(ranges_).first(ranges_.size() - 1); }

  /// The first range that ends after `position`. If there is none, it begins at kUnlimited.
  Range next(u64 position) const {
    const u64* const first = bucket_of(position);
    return *std::ranges::upper_bound(&ranges_[first[0]], &ranges_[first[1]], position, {},
                                     &Range::end);
  }

 private:
  const u64* bucket_of(u64 position) const {
    return &firsts_[std::min(position >> bucket_bits_, firsts_.size() - 2)];
  }

  std::vector<Range> ranges_;  ///< Followed by one that begins at kUnlimited.
  u64 bucket_bits_;
  /// For each bucket, the index of the first range that ends after the bucket's start.
  std::vector<u64> firsts_;
};

}  // namespace tokenfeed
