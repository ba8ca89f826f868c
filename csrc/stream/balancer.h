#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/corpus.h"
#include "plan/order.h"

namespace tokenfeed {

/// Sorts the rows of an optimiser update by what their attention costs, so that the rows of each
/// step cost about the same. A state that was saved within an update depends on this order.
class Balancer {
 public:
  Balancer(std::vector<Corpus> corpora, const Order& order)
      : corpora_(std::move(corpora)), order_(order) {}

  /// The indices of the rows, from the costliest down. Rows of equal cost keep their order.
  std::vector<u64> sorted(const Rows& rows);

 private:
  /// The sum of the squared lengths of the row's segments, with its documents isolated.
  u64 cost_of(const Corpus& corpus, std::span<const Piece> pieces) const;

  std::vector<Corpus> corpora_;
  Order order_;
};

}  // namespace tokenfeed
