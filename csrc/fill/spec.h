#pragma once

#include <memory>

#include "base/ends.h"
#include "base/token_type.h"
#include "fill/end_of_document.h"
#include "fill/expand.h"
#include "fill/fields.h"
#include "fill/masked_lm.h"

namespace tokenfeed {

/// How the tokens of a row are divided into segments. A row's padding is always a segment of its
/// own.
enum class Segmentation {
  kWholeRow,   ///< All the tokens are one segment.
  kPieces,     ///< Each piece is a segment.
  kDocuments,  ///< Each piece is first cut where documents end, and each part is a segment.
};
inline constexpr std::string_view kSegmentations[]{"row", "pieces", "documents"};

/// All that decides the bytes of a batch, apart from its rows.
struct FillSpec {
  BufferLayout layout;
  std::vector<i64> pad_ids;  ///< One for each side.
  Segmentation segmentation = Segmentation::kWholeRow;
  std::optional<MaskedLM> transform = {};
  std::optional<EndOfDocument> end_of_document = {};
  /// If set, batches are made in the compact form of expand.h, with tokens of this type. Every
  /// source must store that type, and have neither weights nor exclusions; see _run/contents.py.
  std::optional<TokenType> compact = {};
  i64 first_position = 0;  ///< What each segment's position_ids start from.
  i64 ignore_index = -100;
  std::vector<bool> predict_bos = {};  ///< For each source; or empty, if it is off for all.
  /// Whether the ids of a row, and not only its plan, decide how many of its tokens have loss.
  bool counts_from_ids = false;
  /// Unless this is 0, a batch is only as wide as the longest row of its global batch, rounded up
  /// to a multiple of this.
  u64 trim = 0;
  /// For document_numbers: where each source's documents end.
  std::vector<std::shared_ptr<Ends>> documents = {};

  Constants constants(u64 side) const { return {pad_ids[side], first_position, ignore_index}; }

  bool predicts_bos(i32 source) const {
    return !predict_bos.empty() && predict_bos[static_cast<u64>(source)];
  }

  /// How large a buffer must be to hold any batch.
  u64 buffer_bytes() const {
    const BatchShape& shape = layout.shape();
    const u64 slots = shape.batch_size * shape.seq_len;
    return compact ? bytes_with(slots, slots) : layout.bytes();
  }

  /// How much of its buffer a batch uses, if its last side has so many segments and spans.
  u64 bytes_with(u64 segments, u64 spans) const {
    if (compact) return expansion().spans_offset + spans * sizeof(CompactSpan);
    if (!layout.has(kCuSeqlens)) return layout.bytes();
    const u64 last_side = layout.bytes() - layout.side_bytes();
    return last_side + layout.offsets().bytes[kCuSeqlens] +
           4 * (layout.shape().max_segments.value_or(segments) + 1);
  }

  Expansion expansion() const {
    const BatchShape& shape = layout.shape();
    const u64 rows_offset = round_up(shape.batch_size * shape.seq_len * compact->width, 8);
    const u64 spans_offset = rows_offset + (shape.batch_size + 1) * sizeof(CompactRow);
    return {shape.batch_size, shape.seq_len, compact->width,     rows_offset,   spans_offset,
            layout.offsets(), constants(0),  compact->is_signed, shape.wide_ids};
  }

  /// How rows are cut. That is as `segmentation` says only if something depends on it.
  Segmentation cutting() const {
    const bool is_cut = layout.needs(Needs::kSegments) || layout.shape().pad_segments_to > 1;
    return is_cut ? segmentation : Segmentation::kWholeRow;
  }

  /// Whether a batch depends on the other ranks' rows too.
  bool needs_other_ranks() const { return counts_losses() || layout.has(kNumPairs) || trim > 0; }
  bool counts_losses() const { return layout.has(kNumTargets) || layout.has(kNumLabels); }
};

}  // namespace tokenfeed
