#include "fill/fields.h"

#include <algorithm>

namespace tokenfeed {

BlockLayout::BlockLayout(const std::vector<std::string>& fields, const BatchShape& shape)
    : shape_(shape) {
  for (u64 i = 0; i < kFieldNames.size(); ++i) {
    if (std::ranges::count(fields, kFieldNames[i]) > 0) offsets_[i] = 0;
  }
  const std::vector<u64> slots{shape.batch_size, shape.seq_len};
  const std::string_view id_type = shape.wide_ids ? "int64" : "int32";
  const u64 id_width = shape.wide_ids ? 8 : 4;
  add(Field::kInputIds, id_type, id_width, slots);
  add(Field::kTargets, "int64", 8, slots);
  add(Field::kLabels, "int64", 8, slots);
  add(Field::kLossWeights, "float32", 4, slots);
  add(Field::kPositionIds, id_type, id_width, slots);
  add(Field::kSegmentIds, "int32", 4, slots);
  add(Field::kAttentionMask, "bool", 1, slots);
  add(Field::kSourceIds, "int32", 4, {shape.batch_size});
  add(Field::kReferenceLogps, "float32", 4, {shape.batch_size});
  add(Field::kCuSeqlens, "int32", 4, {shape.max_segments.value_or(slots[0] * slots[1]) + 1});
}

void BlockLayout::add(Field field, std::string_view dtype, u64 width, std::vector<u64> shape) {
  // Generous, as GPU kernels take their vector paths only on aligned tensors.
  constexpr u64 kAlignment = 256;
  if (!has(field)) return;
  u64 bytes = width;
  for (const u64 length : shape) bytes *= length;
  offsets_[static_cast<u64>(field)] = side_bytes_;
  regions_.push_back({kFieldNames[static_cast<u64>(field)], dtype, side_bytes_, std::move(shape)});
  side_bytes_ += ceil_div(bytes, kAlignment) * kAlignment;
}

}  // namespace tokenfeed
