#include "plan/blocks/lane_sort.h"

#include <algorithm>

namespace tokenfeed {
namespace {

constexpr u64 kSpotBits = 32 + std::bit_width(kMostLanes);
constexpr u64 kFewRows = 8;  ///< Listing and sorting so many is quicker than counting them again.

u64 reverse_bits(u64 x) {
  x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
  x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
  return __builtin_bswap64((x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f));
}

}  // namespace

void LaneSort::add(const Stripe& stripe, u32 offset) {
  const u64 base = offset * stripe.before.grid.lanes;
  stripes_.push_back({{base + stripe.lanes.begin, base + stripe.lanes.end}, stripe.passes});
}

std::span<const LaneSort::Pick> LaneSort::at(Range places) {
  picks_.clear();
  if (places.size() == 0) return {};
  visit({0, 0}, {0, rows_in({0, 0})}, places);
  if (!std::ranges::is_sorted(picks_)) std::ranges::sort(picks_);
  return std::span(picks_).subspan(places.begin - first_place_, places.size());
}

u64 LaneSort::rows_in(Group group) const {
  u64 rows = 0;
  for (const auto& [spots, passes] : stripes_) {
    rows += (group.count_below(spots.end) - group.count_below(spots.begin)) * passes;
  }
  return rows;
}

/// Lists at least the `wanted` rows of a group, whose places in the sorted batch are `rows`.
void LaneSort::visit(Group group, Range rows, Range wanted) {
  if (std::max(rows.begin, wanted.begin) >= std::min(rows.end, wanted.end)) return;
  if (rows.size() > std::max(wanted.size(), kFewRows) && group.bits < kSpotBits) {
    const Group zeros{group.low, group.bits + 1};
    const u64 middle = rows.begin + rows_in(zeros);
    visit(zeros, {rows.begin, middle}, wanted);
    visit({group.low | u64{1} << group.bits, zeros.bits}, {middle, rows.end}, wanted);
    return;
  }
  if (picks_.empty()) first_place_ = rows.begin;
  for (u32 i = 0; i < stripes_.size(); ++i) {
    const auto& [spots, passes] = stripes_[i];
    for (u64 spot = group.first_from(spots.begin); spot < spots.end; spot += u64{1} << group.bits) {
      for (u64 pass = 0; pass < passes; ++pass) {
        const u64 row = pass * spots.size() + spot - spots.begin;
        picks_.push_back({reverse_bits(spot), i, static_cast<u32>(row)});
      }
    }
  }
}

}  // namespace tokenfeed
