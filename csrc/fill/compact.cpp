// The filler's part in expanding on a GPU: it gathers the tokens as they are, and lists segments.

#include "fill/filler.h"

namespace tokenfeed {

Expansion FillSpec::expansion() const {
  const BatchShape& shape = layout.shape();
  const auto signed_ = [](u64 value) { return static_cast<i64>(value); };
  const auto at = [&](Field field) {
    return layout.has(field) ? signed_(layout.offset_of(field)) : Expansion::kAbsent;
  };
  const u64 rows_offset = 8 * ceil_div(shape.batch_size * shape.seq_len * compact->width, 8);
  const u64 segments_offset = rows_offset + (shape.batch_size + 1) * sizeof(CompactRow);
  using enum Field;
  return {signed_(shape.batch_size),
          signed_(shape.seq_len),
          pad_ids[0],
          signed_(compact->width),
          compact->is_signed,
          shape.wide_ids,
          signed_(rows_offset),
          signed_(segments_offset),
          at(kInputIds),
          at(kTargets),
          at(kLabels),
          at(kLossWeights),
          at(kPositionIds),
          at(kSegmentIds),
          at(kAttentionMask),
          at(kSourceIds),
          at(kCuSeqlens)};
}

u64 FillSpec::bytes_with(u64 count) const {
  if (compact) {
    return static_cast<u64>(expansion().segments_offset) + count * sizeof(CompactSegment);
  }
  if (!layout.has(Field::kCuSeqlens)) return layout.block_bytes();
  const u64 last_side = layout.block_bytes() - layout.side_bytes();
  return last_side + layout.offset_of(Field::kCuSeqlens) +
         4 * (layout.shape().max_segments.value_or(count) + 1);
}

u64 FillSpec::block_bytes() const {
  const BatchShape& shape = layout.shape();
  return compact ? bytes_with(shape.batch_size * shape.seq_len) : layout.block_bytes();
}

void Filler::gather_row(const Cut& row, u64 index, std::byte* block, Scalars& counts) {
  const Expansion at = spec_.expansion();
  const u64 first = index * layout_.shape().seq_len;
  const u64 width = spec_.compact->width;
  auto* const rows = reinterpret_cast<CompactRow*>(block + at.rows_offset);
  auto* const table = reinterpret_cast<CompactSegment*>(block + at.segments_offset);
  const auto listed = [this] { return static_cast<i32>(segment_ends_.size() - 1); };
  const auto end_segment = [&](u64 end, i32 last_target) {
    table[listed()] = {static_cast<i32>(first + end), last_target};
    counts.max_seqlen =
        std::max(counts.max_seqlen, first + end - static_cast<u64>(segment_ends_.back()));
    segment_ends_.push_back(static_cast<i32>(first + end));
  };

  rows[index] = {listed(), static_cast<i32>(row.tokens), row.row.source};
  for (u64 i = 0, end = 0; i < row.pieces.size(); ++i) {
    const Piece& piece = row.pieces[i];
    const Corpus& corpus = corpus_of(row);
    const Range range{piece.start, piece.end() + piece.continues};
    i32 last_target = kIgnore;
    corpus.visit(range, scratch_, [&](const std::byte* tokens) {
      check_ids(corpus, range, tokens);
      std::memcpy(block + (first + end) * width, tokens, piece.length * width);
      if (piece.continues) corpus.kernels().widen(tokens + piece.length * width, 1, &last_target);
    });
    end += piece.length;
    if (isolated_ || end == row.tokens) end_segment(end, last_target);
  }
  if (row.tokens < layout_.shape().seq_len) end_segment(layout_.shape().seq_len, kIgnore);
  rows[index + 1].first_segment = listed();
}

}  // namespace tokenfeed
