#pragma once

#include <string>
#include <vector>

#include "plan/order.h"

namespace tokenfeed {

/// Says which source each row of a blend comes from.
///
/// With weights 1 and 3, the rows are cut into groups of four, called strata, and the light source
/// gets one random row of each. So the source of any row can be computed directly, each source is
/// always less than one row off its share, and no rank always draws the same source.
///
/// More sources are the leaves of a Huffman tree over their weights. Each node divides the rows
/// that reach it between its two children in that way.
///
/// New weights start a new schedule. If a source was owed half a row by then, its first stratum is
/// half as long. So however often the weights change, each source gets what they add up to.
class Schedule {
 public:
  /// A source's name and weight. Some weights may be zero, but not all. Their sum is below 2^62.
  using Share = std::pair<std::string, u64>;

  static constexpr int kCreditBits = 32;

  struct Turn {
    u64 source;
    u64 count;  ///< How many earlier rows came from this source.
  };

  /// A finite blend has each source's number of rows as its weight. The strata of every node then
  /// end together with the epoch, which has each row once. `is_periodic` says that the blend is
  /// finite. Every later epoch then takes its turns in the same order as the first.
  ///
  /// A schedule that takes over from another deals the rows from `first_row` on, and counts only
  /// those. `credits` has the rows that each source is owed, in units of 2^-kCreditBits, or is
  /// empty if all are 0.
  Schedule(const std::vector<Share>& shares, const Order& order, bool is_periodic,
           u64 first_row = 0, const std::vector<i64>& credits = {});

  /// The rows after which the turns repeat, or kUnlimited.
  u64 period() const { return period_; }

  u64 weight_of(u64 source) const { return nodes_.at(source).weight; }

  Turn at(u64 row) const;

  /// How many of the first `rows` rows come from each source.
  std::vector<u64> counts(u64 rows) const;

 private:
  struct Node {
    u64 weight;
    Key key;
    u64 light = 0;
    u64 heavy = 0;
    i64 credit = 0;  ///< The sum of its sources'.
    i64 lead = 0;    ///< How far its strata are moved to earlier rows; `weight` is one stratum.
  };

  /// How a node divides the rows that reach it, as seen from one of those rows.
  struct Split {
    u64 light_before;  ///< How many of the earlier rows went to the light child.
    bool is_light;     ///< Whether this row goes to the light child.
  };

  Split split(const Node& node, u64 row) const;

  u64 num_sources_;
  std::vector<Node> nodes_;  ///< The sources first; a parent comes after its children.
  u64 root_;
  u64 period_;
  u64 first_row_;
};

}  // namespace tokenfeed
