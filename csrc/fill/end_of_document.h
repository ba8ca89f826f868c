#pragma once

#include <span>

#include "base/numbers.h"
#include "simd/kernels.h"

namespace tokenfeed {

/// Megatron's reset_position_ids and eod_mask_loss. Both apply wherever the end-of-document `id`
/// occurs in a row, whatever boundaries the shard stores.
struct EndOfDocument {
  u64 id = 0;
  bool resets_positions = false;  ///< Positions start again at 0 in the slot after `id`.
  bool masks_loss = false;        ///< The slot of `id` has loss weight 0, but keeps its target.

  template <class Id>
  void apply(std::span<const Id> ids, Id* positions, float* weights) const {
    constexpr u64 kStep = 4096;
    static const Kernels kernels = simd_path().kernels({sizeof(Id), true});
    u32 found[kStep];
    u64 start = 0;
    const auto restart_until = [&](u64 end) {
      if (resets_positions && start > 0) count_from(0, positions + start, end - start);
      start = end;
    };
    for (u64 first = 0; first < ids.size(); first += kStep) {
      const u64 hits = kernels.find(reinterpret_cast<const std::byte*>(&ids[first]),
                                    std::min(kStep, ids.size() - first), id, found);
      for (u64 i = 0; i < hits; ++i) {
        if (masks_loss) weights[first + found[i]] = 0;
        restart_until(first + found[i] + 1);
      }
    }
    restart_until(ids.size());
  }
};

}  // namespace tokenfeed
