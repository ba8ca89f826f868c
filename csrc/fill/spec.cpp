#include "fill/spec.h"

namespace tokenfeed {

Expansion FillSpec::expansion() const {
  const BatchShape& shape = layout.shape();
  const u64 rows_offset = round_up(shape.batch_size * shape.seq_len * compact->width, 8);
  const u64 spans_offset = rows_offset + (shape.batch_size + 1) * sizeof(CompactRow);
  return {shape.batch_size, shape.seq_len, compact->width,     rows_offset,   spans_offset,
          layout.offsets(), constants(0),  compact->is_signed, shape.wide_ids};
}

u64 FillSpec::bytes_with(u64 segments, u64 spans) const {
  if (compact) return expansion().spans_offset + spans * sizeof(CompactSpan);
  if (!layout.has(kCuSeqlens)) return layout.bytes();
  const u64 last_side = layout.bytes() - layout.side_bytes();
  return last_side + layout.offsets().bytes[kCuSeqlens] +
         4 * (layout.shape().max_segments.value_or(segments) + 1);
}

u64 FillSpec::buffer_bytes() const {
  const BatchShape& shape = layout.shape();
  const u64 slots = shape.batch_size * shape.seq_len;
  return compact ? bytes_with(slots, slots) : layout.bytes();
}

}  // namespace tokenfeed
