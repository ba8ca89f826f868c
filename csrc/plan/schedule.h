#pragma once

#include <string>
#include <vector>

#include "base/hash.h"

namespace tokenfeed {

/// Which source each row of a blend comes from, with random access and no state.
///
/// The sources are the leaves of a Huffman tree over their weights. A node cuts the rows that reach
/// it into strata, one for each row of its lighter child, and hands that child a keyed random row
/// of each. So every node is less than one row off its share at every point, and the pattern can't
/// fall in step with the ranks.
class Schedule {
 public:
  struct Share {
    std::string name;
    u64 weight;  ///< May be zero, but not for all. The sum is below 2^62.
  };

  struct Turn {
    u64 source;
    u64 count;  ///< How many earlier rows came from this source.
  };

  Schedule(const std::vector<Share>& shares, Key key);

  Turn at(u64 row) const;

  /// How many of the first `rows` rows come from each source.
  std::vector<u64> counts(u64 rows) const;

 private:
  struct Node {
    u64 weight;
    Key key;
    u64 light = 0;
    u64 heavy = 0;
  };

  struct Split {
    u64 light_before;
    bool is_light;
  };

  Split split(const Node& node, u64 row) const;

  u64 num_sources_;
  std::vector<Node> nodes_;  ///< The sources first; a parent comes after its children.
  u64 root_;
};

}  // namespace tokenfeed
