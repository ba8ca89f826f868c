#pragma once

#include <algorithm>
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

  MaskedLM(Settings settings, u64 seed, const std::vector<std::string>& source_names)
      : settings_(std::move(settings)) {
    std::ranges::sort(settings_.special_ids);
    for (const std::string& name : source_names) {
      keys_.push_back(Key().with(seed).with(name).with("mask"));
    }
  }

  /// Masks a row's `ids` in place, copies each selected id to its place in `labels`, and returns
  /// how many tokens were selected. Tokens with a weight of zero are never selected; `weights` may
  /// be empty. If chance selects no token, the eligible one that came nearest is selected.
  u64 apply(const Row& row, std::span<i64> ids, std::span<const float> weights, i64* labels) const {
    const Key key = keys_[static_cast<u64>(row.source)].with(row.epoch).with(row.number);
    const u64 selected_below = threshold(settings_.rate);
    const u64 masked_below = threshold(settings_.mask_share);
    const u64 replaced_below = masked_below + threshold(settings_.random_share);
    const Range replacements = settings_.replacements;
    const auto chance = [&](u64 i) { return draw(key.bits(3 * i)); };
    const auto is_eligible = [&](u64 i) {
      return !std::ranges::binary_search(settings_.special_ids, ids[i]) &&
             (weights.empty() || weights[i] != 0);
    };
    u64 selected = 0;
    const auto select = [&](u64 i) {
      labels[i] = ids[i];
      ++selected;
      const u64 fate = draw(key.bits(3 * i + 1));
      if (fate < masked_below) {
        ids[i] = settings_.mask_id;
      } else if (fate < replaced_below) {
        ids[i] =
            static_cast<i64>(replacements.begin + below(key.bits(3 * i + 2), replacements.size()));
      }
    };
    for (u64 i = 0; i < ids.size(); ++i) {
      if (chance(i) < selected_below && is_eligible(i)) select(i);
    }
    if (selected > 0 || settings_.rate == 0) return selected;
    std::optional<u64> nearest;
    for (u64 i = 0; i < ids.size(); ++i) {
      if ((!nearest || chance(i) < chance(*nearest)) && is_eligible(i)) nearest = i;
    }
    if (nearest) select(*nearest);
    return selected;
  }

 private:
  // Chances are compared as 53-bit integers, so that no rounding can differ between CPUs.
  static u64 threshold(double chance) { return static_cast<u64>(chance * 0x1p53); }
  static u64 draw(u64 bits) { return bits >> 11; }

  Settings settings_;
  std::vector<Key> keys_;  ///< One for each source.
};

}  // namespace tokenfeed
