#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/hash.h"
#include "base/rows.h"

namespace tokenfeed {

/// BERT's corruption, as a pure function of the seed and of which row it is.
class MaskedLM {
 public:
  struct Settings {
    i64 mask_id;
    Range replacements;
    std::vector<i64> special_ids;
    double rate;
    double mask_share;
    double random_share;
  };

  MaskedLM(Settings settings, u64 seed, const std::vector<std::string>& source_names);

  /// Corrupts a row's `ids`, writes as many `labels`, and returns how many places were selected.
  /// Tokens with a weight of zero are left alone; `weights` may be empty.
  u64 apply(const Row& row, std::span<i64> ids, std::span<const float> weights, i64* labels) const;

 private:
  Settings settings_;
  std::vector<Key> keys_;  ///< By source.
};

}  // namespace tokenfeed
