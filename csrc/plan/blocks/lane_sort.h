#pragma once

#include <vector>

#include "plan/blocks/block_order.h"

namespace tokenfeed {

/// Sorts the rows of a global batch by lane, so that a rank's share comes from the same few lanes
/// at every step. This is not part of the frozen order.
///
/// Lanes are sorted by their numbers with the bits reversed: 8 lanes as 0 4 2 6 1 5 3 7. So with
/// two ranks, the first always gets the even lanes, even if a batch has only lanes 2 to 5. In a
/// blend, each source's lanes are spread over the same line, from an offset of its own.
///
/// A rank needs only its own run of the sorted rows. It finds that by counting whole stripes, so
/// its work does not grow with the global batch.
class LaneSort {
 public:
  struct Pick {
    u64 rank_key;  ///< What the rows are sorted by, before their order in the stream.
    u32 stripe;
    u32 row;  ///< Counted from the start of the stripe.
    auto operator<=>(const Pick&) const = default;
  };

  void clear() { stripes_.clear(); }

  /// `offset` is any number that is the same for all stripes of a source.
  void add(const Stripe& stripe, u32 offset);

  /// The rows that have those places in the sorted batch. The result lasts until the next call.
  std::span<const Pick> at(Range places);

 private:
  /// A stripe whose lanes have the source's offset above their own bits. Each such number is a
  /// spot.
  struct Spots {
    Range spots;
    u64 passes;
  };

  /// The spots whose lowest `bits` bits are `low`. They are neighbours in the sorted batch.
  struct Group {
    u64 low;
    u64 bits;

    u64 first_from(u64 spot) const { return spot + ((low - spot) & ((u64{1} << bits) - 1)); }
    u64 count_below(u64 spot) const { return (spot + (u64{1} << bits) - 1 - low) >> bits; }
  };

  u64 rows_in(Group group) const;
  void visit(Group group, Range rows, Range wanted);

  std::vector<Spots> stripes_;
  std::vector<Pick> picks_;
  u64 first_place_ = 0;  ///< Where `picks_` starts in the sorted batch.
};

}  // namespace tokenfeed
