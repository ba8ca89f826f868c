#include "fill/fields.h"

#include <algorithm>

namespace tokenfeed {

std::vector<std::string> field_names() {
  std::vector<std::string> names;
  for (const FieldInfo& field : kFields) names.emplace_back(field.name);
  return names;
}

BufferLayout::BufferLayout(const std::vector<std::string>& fields, const BatchShape& shape)
    : shape_(shape) {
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

}  // namespace tokenfeed
