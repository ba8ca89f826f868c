#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/hash.h"
#include "base/rows.h"

namespace tokenfeed {

/// Masks tokens as BERT does. The random choices depend only on the seed and on the row's source,
/// epoch and number.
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

  /// Masks a row's `ids` in place, copies each selected id to its place in `labels`, and returns
  /// how many tokens were selected. Tokens with a weight of zero are never selected; `weights` may
  /// be empty. If chance selects no token, the eligible one that came nearest is selected.
  u64 apply(const Row& row, std::span<i64> ids, std::span<const float> weights, i64* labels) const;

 private:
  Settings settings_;
  std::vector<Key> keys_;  ///< One for each source.
};

}  // namespace tokenfeed
