#pragma once

#include <algorithm>
#include <vector>

#include "base/ends.h"

namespace tokenfeed {

/// The ranges of tokens that `Corpus.without` has turned into padding.
class Exclusions {
 public:
  /// `ranges` may be in any order, and may overlap.
  explicit Exclusions(std::vector<Range> ranges) {
    std::ranges::sort(ranges, {}, &Range::begin);
    std::vector<u64> ends;
    for (const Range& range : ranges) {
      if (!ends.empty() && range.begin <= ends.back()) {
        ends.back() = std::max(ends.back(), range.end);
      } else if (range.size() > 0) {
        begins_.push_back(range.begin);
        ends.push_back(range.end);
      }
    }
    ends_ = Ends(std::move(ends));
  }

  /// In order. None is empty, and no two touch.
  std::vector<Range> ranges() const {
    std::vector<Range> all;
    for (u64 i = 0; i < ends_.size(); ++i) all.push_back({begins_[i], ends_[i]});
    return all;
  }

  /// The first range that ends after `position`. If there is none, it begins at kUnlimited.
  Range next(u64 position) const {
    const u64 i = ends_.first_above(position);
    return i < ends_.size() ? Range{begins_[i], ends_[i]} : Range{kUnlimited, kUnlimited};
  }

 private:
  std::vector<u64> begins_;
  Ends ends_;
};

}  // namespace tokenfeed
