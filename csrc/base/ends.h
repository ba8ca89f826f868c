#pragma once

#include <algorithm>
#include <vector>

#include "base/tables.h"

namespace tokenfeed {

/// Where each of many stretches ends, such as the shards of a corpus. It finds the stretch that
/// holds a position.
///
/// Every piece of every row is looked up, and a binary search over a million ends would take longer
/// than copying the piece. So the positions are cut into equal buckets, at most as many as there
/// are ends, and a look-up searches one bucket.
class Ends {
 public:
  /// No end is below the one before it.
  explicit Ends(std::vector<u64> ends = {})
      : ends_(std::move(ends)),
        bucket_bits_(static_cast<u64>(std::bit_width(last() / (size() + 1)))) {
    const u64 buckets = (last() >> bucket_bits_) + 2;
    firsts_ = table_for(buckets);
    for (u64 bucket = 0, first = 0; bucket < buckets; ++bucket) {
      while (first < size() && ends_[first] >> bucket_bits_ < bucket) ++first;
      firsts_.push_back(first);
    }
  }

  u64 size() const { return ends_.size(); }
  u64 operator[](u64 i) const { return ends_[i]; }
  /// The end of the stretch before stretch `i`, or 0.
  u64 before(u64 i) const { return i == 0 ? 0 : ends_[i - 1]; }
  u64 last() const { return before(size()); }

  /// The index of the first end above `position`, or `size()`.
  u64 first_above(u64 position) const {
    const u64* const first = &firsts_[std::min(position >> bucket_bits_, firsts_.size() - 2)];
    const u64* const ends = ends_.data();
    return static_cast<u64>(std::upper_bound(ends + first[0], ends + first[1], position) - ends);
  }

 private:
  std::vector<u64> ends_;
  u64 bucket_bits_;
  /// For each bucket, the index of the first end that is in it or beyond it.
  std::vector<u64> firsts_;
};

}  // namespace tokenfeed
