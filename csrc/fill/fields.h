#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "fill/rules.h"
#include "fill/slice.h"

namespace tokenfeed {

/// What a field has one value for.
enum class Per { kSlot, kRow, kPair, kSegmentEdge, kBatch };

/// What must be found out about a row to write a field. Each level includes those before it. Work
/// that no chosen field needs is skipped.
enum class Needs { kTokens, kSegments, kWeights };

struct FieldInfo {
  std::string_view name;
  Per per;
  Needs needs;
  std::string_view dtype = "";  ///< Empty for the type that the user chose for ids.
  u64 width = 0;                ///< Of that dtype, in bytes.
};

inline constexpr FieldInfo kFields[kNumFields] = {
    {"input_ids", Per::kSlot, Needs::kTokens},
    {"targets", Per::kSlot, Needs::kWeights, "int64", 8},
    {"labels", Per::kSlot, Needs::kWeights, "int64", 8},
    {"loss_weights", Per::kSlot, Needs::kWeights, "float32", 4},
    {"position_ids", Per::kSlot, Needs::kSegments},
    {"segment_ids", Per::kSlot, Needs::kSegments, "int32", 4},
    {"seq_idx", Per::kSlot, Needs::kSegments, "int32", 4},
    {"attention_mask", Per::kSlot, Needs::kTokens, "bool", 1},
    {"pair_ids", Per::kSlot, Needs::kWeights, "int32", 4},
    {"source_ids", Per::kRow, Needs::kTokens, "int32", 4},
    {"side_logps", Per::kRow, Needs::kWeights, "float32", 4},
    {"reference_logps", Per::kPair, Needs::kWeights, "float32", 4},
    {"cu_seqlens_unpadded", Per::kSegmentEdge, Needs::kSegments, "int32", 4},
    {"cu_seqlens", Per::kSegmentEdge, Needs::kSegments, "int32", 4},
    {"max_seqlen", Per::kBatch, Needs::kSegments},
    {"num_targets", Per::kBatch, Needs::kWeights},
    {"num_labels", Per::kBatch, Needs::kWeights},
    {"num_pairs", Per::kBatch, Needs::kTokens},
    {"num_items_in_batch", Per::kBatch, Needs::kWeights}};

inline std::vector<std::string> field_names() {
  std::vector<std::string> names;
  for (const FieldInfo& field : kFields) names.emplace_back(field.name);
  return names;
}

inline constexpr u64 kMostSides = 4;

struct BatchShape {
  u64 batch_size = 0;
  u64 seq_len = 0;
  bool wide_ids = true;  ///< int64 rather than int32, for input_ids and position_ids.
  std::optional<u64> max_segments;
  /// How many times the batch has every field: 2 for pairs that are not packed. With
  /// more than one side, side i of a row holds only the row's i-th piece.
  u64 sides = 1;
  u64 pad_segments_to = 1;
  Slice slice = {};
};

/// The type and shape of one field's tensor.
struct Region {
  std::string_view dtype;
  std::vector<u64> shape;  ///< For a list of edges or pairs, the largest shape that it can have.
};

/// The chosen fields of a batch, laid out one after the other in a single buffer.
class BufferLayout {
 public:
  BufferLayout(const std::vector<std::string>& fields, const BatchShape& shape) : shape_(shape) {
    // Each tensor starts at a multiple of this many bytes, as GPU kernels use their faster,
    // vectorised code only on aligned tensors.
    constexpr u64 kAlignment = 256;
    const u64 row_slots = shape.seq_len / shape.slice.size;
    const u64 most_segments = shape.batch_size * shape.seq_len / shape.pad_segments_to;
    for (u64 i = 0; i < kNumFields; ++i) {
      auto [name, per, needs, dtype, width] = kFields[i];
      offsets_.bytes[i] = Offsets::kAbsent;
      if (std::ranges::count(fields, name) == 0) continue;
      offsets_.bytes[i] = side_bytes_;
      needs_ = std::max(needs_, needs);
      if (per == Per::kBatch) continue;  // A plain number, which takes no room in the buffer.

      if (dtype.empty()) dtype = shape.wide_ids ? "int64" : "int32";
      if (width == 0) width = shape.wide_ids ? 8 : 4;
      std::vector<u64> sizes{per == Per::kRow ? shape.batch_size
                                              : shape.max_segments.value_or(most_segments) + 1};
      if (per == Per::kSlot) sizes = {shape.batch_size, row_slots};
      if (per == Per::kPair) sizes = {most_segments / 2, 2};
      regions_[i] = {dtype, sizes};
      side_bytes_ += round_up(width * sizes[0] * (sizes.size() > 1 ? sizes[1] : 1), kAlignment);
    }
  }

  const BatchShape& shape() const { return shape_; }
  u64 side_bytes() const { return side_bytes_; }
  u64 bytes() const { return side_bytes_ * shape_.sides; }

  const Region& region(Field field) const { return regions_[field]; }

  /// Those of the first side. Each further side lies `side_bytes()` after the one before.
  const Offsets& offsets() const { return offsets_; }

  bool has(Field field) const { return offsets_.bytes[field] != Offsets::kAbsent; }
  bool needs(Needs work) const { return needs_ >= work; }

 private:
  BatchShape shape_;
  Offsets offsets_;
  Needs needs_ = Needs::kTokens;
  Region regions_[kNumFields];
  u64 side_bytes_ = 0;
};

}  // namespace tokenfeed
