#include "fill/segments.h"

#include <stdexcept>
#include <utility>

#include "corpus/boundaries.h"

namespace tokenfeed {

const CutRow& RowCutter::cut(const Rows& rows, u64 index, u64 side) {
  const BufferLayout& layout = spec_.layout;
  const auto seq_len = static_cast<u32>(layout.shape().seq_len);
  const bool is_filler = index >= rows.size();
  const std::span<const Piece> planned = is_filler ? std::span<const Piece>() : rows.pieces(index);
  row_.row = is_filler ? Row{} : rows.row(index);
  row_.corpus = is_filler ? nullptr : &corpus_of(row_.row, corpora_);
  // An index beyond the batch is another rank's row. That is only counted and never written, so any
  // `first` will do.
  row_.first = index < layout.shape().batch_size ? static_cast<u32>(index) * seq_len : 0;
  row_.tokens = row_.excluded = row_.rounding = 0;
  segment_is_due_ = true;
  predicts_bos_ = !is_filler && spec_.predicts_bos(row_.row.source);
  row_.pair_sides.clear();
  row_.bos_targets.clear();
  row_.bos_labels.clear();
  row_.pieces.clear();
  row_.spans.clear();
  row_.label_weights.clear();
  row_.target_weights.clear();

  const Segmentation how = spec_.cutting();
  const bool has_sides = layout.shape().sides > 1 && !planned.empty();
  const Range own = has_sides ? Range{side, side + 1} : Range{0, planned.size()};
  const std::span<const Piece> pieces = planned.subspan(own.begin, own.size());
  if (row_.row.cropped.size() > 0) {
    add_crop(Crop(*row_.corpus, row_.row.cropped, pieces[0]), how == Segmentation::kPieces);
  } else if (how == Segmentation::kDocuments) {
    for (const Piece& piece : pieces) add_documents(piece);
  } else if (how == Segmentation::kPieces) {
    for (const Piece& piece : pieces) add_piece(piece, true);
  } else {
    bool was_cut = false;
    for_each_joined(pieces, [&](const Piece& piece) {
      // No loss crosses a join at which a document is cut, so a new span starts there.
      span_is_due_ = std::exchange(was_cut, piece.continues) || piece.is_tail;
      add_piece(piece, false);
    });
  }
  if (row_.tokens > seq_len) throw std::logic_error("a planned row is too long");
  if (row_.row.last_target) row_.spans.back().kind = Span::kContinued;
  if (row_.tokens > 0 && (layout.needs(Needs::kWeights) || spec_.transform) &&
      (row_.corpus->has_weights() || row_.corpus->has_pairs() ||
       (spec_.transform && row_.excluded + row_.rounding > 0))) {
    find_pair_sides(planned, own);
    weigh();
  }
  if (row_.tokens < seq_len) {
    const u32 begin = row_.first + row_.tokens;
    row_.spans.push_back({begin, row_.first + seq_len, Span::kPadding, begin});
  }
  return row_;
}

/// Adds a piece to the row: as a new segment if `starts_segment`, and otherwise to the last one.
void RowCutter::add_piece(Piece piece, bool starts_segment) {
  const u64 multiple = spec_.layout.shape().pad_segments_to;
  segment_is_due_ |= starts_segment;
  if (predicts_bos_ && piece.length > 0) note_start(piece.start);
  add_run(piece, starts_segment);
  if (predicts_bos_ && piece.length > 0) note_end(piece);
  if (multiple == 1) return;
  const auto rounding = static_cast<u32>(round_up(piece.length, multiple) - piece.length);
  append({kBlank, rounding}, Span::kRounding);
  row_.rounding += rounding;
}

/// A crop fills its row. Each of its pieces is a span, so that no target or label crosses a join.
void RowCutter::add_crop(const Crop& crop, bool is_isolated) {
  for (const Piece& piece : crop.pieces()) {
    span_is_due_ = true;
    add_run(piece, is_isolated);
  }
  if (predicts_bos_) note_end(crop.pieces().back());
}

void RowCutter::add_run(Piece piece, bool is_isolated) {
  if (row_.corpus->exclusions() == nullptr) return add_tokens(piece);
  // Making segments of a piece's excluded tokens would leave lengths that are no multiples.
  add_without_excluded(piece, is_isolated && spec_.layout.shape().pad_segments_to == 1);
}

/// For predict_bos: gives the next slot a label if it is a BOS just after a document's end.
void RowCutter::note_start(u64 position) {
  const u32 slot = row_.first + row_.tokens;
  if (row_.bos_targets.empty() || row_.bos_targets.back() + 1 != slot) return;
  const BufferLayout& layout = spec_.layout;
  if (!layout.has(kLabels) && !layout.has(kNumLabels) && !layout.has(kNumItems)) return;
  if (row_.corpus->count_excluded({position, position + 1}) == 0 &&
      row_.corpus->has_id_at(position, row_.corpus->vocabulary().first_id)) {
    row_.bos_labels.push_back(slot);
  }
}

/// For predict_bos: gives the last slot a target if `piece`, which was just added, ends a document.
void RowCutter::note_end(const Piece& piece) {
  if (piece.continues || !row_.spans.back().has_tokens()) return;
  row_.bos_targets.push_back(row_.first + row_.tokens - 1);
}

/// If `is_isolated`, each run of excluded tokens becomes a segment, and otherwise only a span.
void RowCutter::add_without_excluded(Piece piece, bool is_isolated) {
  for (u64 at = piece.start; at < piece.end();) {
    // The token after the piece matters too, as it may be the last one's target.
    const Range gap = row_.corpus->first_excluded({at, piece.end() + piece.continues});
    const u64 begin = std::min(gap.begin, piece.end());
    const u64 end = std::min(gap.end, piece.end());
    add_tokens({at, static_cast<u32>(begin - at), gap.begin > piece.end()});
    if (begin == end) return;
    if (!segment_is_due_ && !span_is_due_ && row_.pieces.back().continues) {
      // The last token's target would be the next one in the row, which is excluded.
      row_.pieces.back().continues = false;
      row_.spans.back().kind = Span::kEnded;
    }
    segment_is_due_ |= is_isolated;
    append({kBlank, static_cast<u32>(end - begin)}, Span::kPadding);
    segment_is_due_ |= is_isolated;
    row_.excluded += row_.pieces.back().length;
    at = end;
  }
}

void RowCutter::append(Piece piece, Span::Kind kind) {
  if (piece.length == 0) return;
  const u32 begin = row_.first + row_.tokens;
  std::vector<Span>& spans = row_.spans;
  const bool starts_segment = std::exchange(segment_is_due_, false);
  if (std::exchange(span_is_due_, false) || starts_segment || kind >= Span::kPadding ||
      !spans.back().has_tokens()) {
    const u32 segment_begin = starts_segment ? begin : spans.back().segment_begin;
    spans.emplace_back().begin = begin;
    spans.back().segment_begin = segment_begin;
  }
  spans.back().end = begin + piece.length;
  spans.back().kind = kind;
  row_.pieces.push_back(piece);
  row_.tokens += piece.length;
}

/// Makes a segment of each document, or part of one, in the piece.
void RowCutter::add_documents(const Piece& piece) {
  find_edges(*row_.corpus, {piece.start + 1, piece.end() + 1}, scratch_, edges_);
  u64 start = piece.start;
  for (const u64 edge : edges_) {
    add_piece({start, static_cast<u32>(edge - start), false}, true);
    start = edge;
  }
  add_piece({start, static_cast<u32>(piece.end() - start), piece.continues}, true);
}

/// In a corpus of pairs, `planned` has two pieces for each pair. The row holds those in `own`.
void RowCutter::find_pair_sides(std::span<const Piece> planned, Range own) {
  prompts_.clear();
  if (!row_.corpus->has_pairs()) return;
  for (u64 i = own.begin, next = 0; i < own.end; ++i) {
    const u64 begin = std::exchange(
        next, next + round_up(planned[i].length, spec_.layout.shape().pad_segments_to));
    const u64 start = planned[i - i % 2].start;
    if (row_.corpus->count_excluded({start, start + 1}) > 0) continue;
    if (i == own.begin || i % 2 == 0) row_.corpus->find_pairs({start, start + 1}, pairs_);
    const Pair& pair = pairs_.at(0);
    const auto slot = static_cast<u32>(row_.first + begin);
    row_.pair_sides.push_back({slot, slot + planned[i].length, pair.logps[i % 2]});
    prompts_.push_back({begin, begin + std::min(pair.prompt_length, planned[i].length)});
  }
}

/// Sets the row's `label_weights` and `target_weights`. The prompts of pairs get weight 0.
void RowCutter::weigh() {
  auto prompt = prompts_.begin();
  row_.label_weights.resize(row_.tokens + 1);
  float* const weights = row_.label_weights.data();
  const Piece* piece = row_.pieces.data();
  for (const Span& span : row_.spans) {
    const u32 begin = span.begin - row_.first;
    const u32 end = span.end - row_.first;
    // `weights[end]` is borrowed for the weight of the span's last target, which stays 0 if
    // there is none. The next span overwrites it, or `pop_back` below removes it.
    weights[end] = 0;
    for (u32 at = begin; at < end; at += piece++->length) {
      const Range read{piece->start, piece->end() + piece->continues};
      if (piece->start == kBlank) {
        std::fill_n(weights + at, piece->length, 0.0f);
      } else {
        row_.corpus->read_weights(read, scratch_, weights + at);
      }
    }
    for (; prompt != prompts_.end() && prompt->begin < end; ++prompt) {
      std::fill_n(weights + prompt->begin, prompt->size(), 0.0f);
    }
    row_.target_weights.insert(row_.target_weights.end(), weights + begin + 1, weights + end + 1);
  }
  row_.label_weights.pop_back();
}

}  // namespace tokenfeed
