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
    {"document_numbers", Per::kSlot, Needs::kTokens, "int64", 8},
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
  /// For a list of edges or pairs, the largest shape that it can have. `columns` is 0 if it has one
  /// dimension.
  u64 rows, columns;
};

/// The chosen fields of a batch, laid out one after the other in a single buffer.
class BufferLayout {
 public:
  BufferLayout(const std::vector<std::string>& fields, const BatchShape& shape) : shape_(shape) {
    for (u64 i = 0; i < kNumFields; ++i) {
      const bool is_chosen = std::ranges::count(fields, kFields[i].name) > 0;
      offsets_.bytes[i] = is_chosen ? 0 : Offsets::kAbsent;
      if (is_chosen) needs_ = std::max(needs_, kFields[i].needs);
    }
    set_seq_len(shape.seq_len);
  }

  /// Lays the fields out for rows of that many slots. `trim` gives each batch its own number.
  void set_seq_len(u64 seq_len) {
    // Each tensor starts at a multiple of this many bytes, as GPU kernels use their faster,
    // vectorised code only on aligned tensors.
    constexpr u64 kAlignment = 256;
    shape_.seq_len = seq_len;
    side_bytes_ = 0;
    const u64 most_segments = shape_.batch_size * seq_len / shape_.pad_segments_to;
    for (u64 i = 0; i < kNumFields; ++i) {
      if (!has(Field(i))) continue;
      auto [name, per, needs, dtype, width] = kFields[i];
      offsets_.bytes[i] = side_bytes_;
      if (per == Per::kBatch) continue;  // A plain number, which takes no room in the buffer.

      if (dtype.empty()) dtype = shape_.wide_ids ? "int64" : "int32";
      if (width == 0) width = shape_.wide_ids ? 8 : 4;
      Region& region = regions_[i] = {dtype, shape_.batch_size, 0};
      if (per == Per::kSlot) region.columns = seq_len / shape_.slice.size;
      if (per == Per::kPair) region = {dtype, most_segments / 2, 2};
      if (per == Per::kSegmentEdge) region.rows = shape_.max_segments.value_or(most_segments) + 1;
      side_bytes_ += round_up(width * region.rows * std::max<u64>(region.columns, 1), kAlignment);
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
  Region regions_[kNumFields] = {};
  u64 side_bytes_ = 0;
};

}  // namespace tokenfeed
