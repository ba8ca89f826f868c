#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

inline constexpr u64 kMostSides = 4;
inline constexpr i64 kIgnore = -100;  ///< PyTorch's ignore_index.

/// In the order of their regions. The one whose length varies is last, so a copy can stop early.
enum class Field {
  kInputIds,
  kTargets,
  kLabels,
  kLossWeights,
  kPositionIds,
  kSegmentIds,
  kAttentionMask,
  kSourceIds,
  kReferenceLogps,
  kCuSeqlens,
  kMaxSeqlen,
  kNumTargets,
  kNumLabels,
};

inline constexpr std::array<std::string_view, 13> kFieldNames = {
    "input_ids",   "targets",        "labels",     "loss_weights",    "position_ids",
    "segment_ids", "attention_mask", "source_ids", "reference_logps", "cu_seqlens",
    "max_seqlen",  "num_targets",    "num_labels"};

struct BatchShape {
  u64 batch_size = 0;
  u64 seq_len = 0;
  bool wide_ids = true;  ///< int64 rather than int32, for input_ids and position_ids.
  std::optional<u64> max_segments;
  /// 2 for pairs. With more than 1, every field comes once for each, from that piece of the row.
  u64 sides = 1;
};

/// Where a tensor lies in a block.
struct Region {
  std::string_view field;
  std::string_view dtype;
  u64 offset;
  std::vector<u64> shape;  ///< For cu_seqlens, the most that it can be.
};

/// The chosen fields of a batch, laid out in one block of memory.
class BlockLayout {
 public:
  BlockLayout(const std::vector<std::string>& fields, const BatchShape& shape);

  const BatchShape& shape() const { return shape_; }
  u64 side_bytes() const { return side_bytes_; }
  u64 block_bytes() const { return side_bytes_ * shape_.sides; }
  /// Those of the first side; the second's lie `side_bytes()` further on.
  const std::vector<Region>& regions() const { return regions_; }

  bool has(Field field) const { return offsets_[static_cast<u64>(field)].has_value(); }

  u64 offset_of(Field field) const { return offsets_[static_cast<u64>(field)].value(); }

  /// Element `index` of a field, or null if the field was not chosen.
  template <class T>
  T* at(std::byte* block, Field field, u64 index) const {
    const std::optional<u64>& offset = offsets_[static_cast<u64>(field)];
    return offset ? reinterpret_cast<T*>(block + *offset) + index : nullptr;
  }

 private:
  void add(Field field, std::string_view dtype, u64 width, std::vector<u64> shape);

  BatchShape shape_;
  std::array<std::optional<u64>, kFieldNames.size()> offsets_;
  std::vector<Region> regions_;
  u64 side_bytes_ = 0;
};

}  // namespace tokenfeed
