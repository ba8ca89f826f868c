#include "fill/builder.h"

#include <numeric>

#include "base/error.h"
#include "base/interrupt.h"

namespace tokenfeed {
namespace {

/// The `out` of `write_span` on the host. Of each range, it writes the slots that lie in `part`.
struct PartSlots {
  const Offsets& fields;
  void* buffer;
  Part part;

  template <class T>
  std::span<T> elements(Field field, u32 begin, u32 end) const {
    begin = std::max(begin, part.begin);
    end = std::min(end, part.end);
    T* const first = begin < end ? fields.at<T>(buffer, field, part.element_of(begin)) : nullptr;
    return {first, first == nullptr ? 0 : end - begin};
  }

  template <class T>
  void set(Field field, u32 begin, u32 end, T value) const {
    std::ranges::fill(elements<T>(field, begin, end), value);
  }

  template <class T>
  void count(Field field, u32 begin, u32 end, T first) const {
    if (const std::span<T> out = elements<T>(field, begin, end); !out.empty()) {
      count_from(static_cast<u64>(first) + (std::max(begin, part.begin) - begin), out.data(),
                 out.size());
    }
  }

  /// Replaces each element by `fn(element, value)`. `values` has one for each of the row's first
  /// slots, or is empty.
  template <class T, class Value, class Fn>
  void merge(Field field, const CutRow& row, const std::vector<Value>& values, Fn fn) const {
    const std::span<T> out =
        elements<T>(field, row.first, row.first + static_cast<u32>(values.size()));
    const u64 first = part.begin - row.first;
    for (u64 i = 0; i < out.size(); ++i) out[i] = fn(out[i], values[first + i]);
  }
};

/// How many of a row's slots from `begin` up to `end` have a weight above zero.
u64 count_weighted(const std::vector<float>& weights, i64 begin, i64 end) {
  if (weights.empty() || begin == end) return static_cast<u64>(end - begin);
  return static_cast<u64>(end - begin - std::count(&weights[0] + begin, &weights[0] + end, 0.0f));
}

void count_losses(const CutRow& row, Scalars& counts) {
  counts.num_labels += row.bos_labels.size();
  counts.num_targets += row.bos_targets.size();
  for (const Span& span : row.spans) {
    counts.num_labels +=
        count_weighted(row.label_weights, span.labels_begin() - row.first, span.end - row.first);
    counts.num_targets +=
        count_weighted(row.target_weights, span.begin - row.first, span.targets_end() - row.first);
  }
}

bool is_cut_before_loss(const CutRow& row) {
  return !row.label_weights.empty() && row.excluded == 0 && row.pieces.back().continues &&
         std::ranges::all_of(row.label_weights, [](float weight) { return weight == 0; });
}

}  // namespace

Counts BatchBuilder::fill(const BatchPlan& plan, std::byte* buffer) {
  if (spec_.trim > 0) spec_.layout.set_seq_len(trimmed_length(plan));
  const BatchShape& shape = layout_.shape();
  Counts counts{.rows = plan.rows.size(), .width = shape.seq_len * shape.sides};
  for (u64 side = 0; side < shape.sides; ++side) {
    fill_side(plan, side, buffer + side * layout_.side_bytes(), counts);
  }
  if (copier_.take_negative_id()) counts.hazards |= kNegativeId;
  counts.used_bytes = spec_.bytes_with(segments_.size(), spans_.size());
  return counts;
}

/// With `trim`, each piece is a row, or a side of one.
u64 BatchBuilder::trimmed_length(const BatchPlan& plan) const {
  u64 longest = 1;
  for (const Rows* rows : {&plan.rows, &plan.other_ranks}) {
    for (u64 i = 0; i < rows->size(); ++i) {
      for (const Piece& piece : rows->pieces(i)) longest = std::max<u64>(longest, piece.length);
    }
  }
  const u64 multiple = std::lcm(spec_.trim, layout_.shape().pad_segments_to);
  return std::min(round_up(longest, multiple), seq_len_);
}

void BatchBuilder::fill_side(const BatchPlan& plan, u64 side, std::byte* buffer, Counts& counts) {
  Scalars& scalars = counts.sides[side];
  segments_.clear();
  spans_.clear();
  const bool counts_own = spec_.counts_losses() || layout_.has(kNumItems);
  roundings_.clear();
  for (u64 index = 0; index < layout_.shape().batch_size; ++index) {
    check_interrupt();
    const CutRow& row = cutter_.cut(plan.rows, index, side);
    list_segments(row, scalars);
    if (spec_.transform) scalars.num_labels += mask(row);
    if (!spec_.transform && counts_own) count_losses(row, scalars);
    if (spec_.compact) {
      write_compact_row(row, index, buffer);
    } else if (layout_.shape().wide_ids) {
      write_row<i64>(row, index, spec_.constants(side), buffer);
    } else {
      write_row<i32>(row, index, spec_.constants(side), buffer);
    }
    if (layout_.has(kDocumentNumbers)) write_document_numbers(row, buffer);
    if (!spec_.compact) write_pairs(row, index, buffer, scalars);
    if (is_cut_before_loss(row)) counts.hazards |= kCutBeforeLoss;
    counts.tokens += row.tokens - row.excluded - row.rounding;
    if (row.row.ragged) counts.width = row.tokens;
  }
  // The mean over all ranks of "sum / num_items" is then the mean over those that have rows.
  scalars.num_items = static_cast<double>(std::max<u64>(scalars.num_labels, 1)) * plan.busy_share;
  for (u64 index = 0; spec_.counts_losses() && index < plan.other_ranks.size(); ++index) {
    check_interrupt();
    const CutRow& row = cutter_.cut(plan.other_ranks, index, side);
    if (spec_.transform) scalars.num_labels += mask(row);
    if (!spec_.transform) count_losses(row, scalars);
  }
  if (layout_.has(kNumPairs)) scalars.num_pairs = scalars.own_pairs + count_pairs(plan.other_ranks);
  finish_segments(buffer, scalars);
}

void BatchBuilder::list_segments(const CutRow& row, Scalars& counts) {
  row_segment_ = segments_.size();
  for (const Span& span : row.spans) {
    if (span.starts_segment()) segments_.emplace_back();
    segments_.back() = span.end;
    counts.max_seqlen = std::max<u64>(counts.max_seqlen, span.end - span.segment_begin);
    if (span.kind == Span::kRounding) {
      roundings_.emplace_back(segments_.size() - 1, span.end - span.begin);
    }
  }
}

/// Masks the whole row into `masked_ids_` and `masked_labels_`, and returns how many labels it got.
u64 BatchBuilder::mask(const CutRow& row) {
  masked_ids_.resize(row.tokens);
  masked_labels_.assign(row.tokens, spec_.ignore_index);
  if (row.tokens == 0) return 0;
  const Part whole[]{{row.first, row.first + row.tokens, 0}};
  copier_.copy(row, whole, masked_ids_.data(), nullptr, nullptr);
  return spec_.transform->apply(row.row, masked_ids_, row.label_weights, masked_labels_.data());
}

template <class Id>
void BatchBuilder::write_row(const CutRow& row, u64 index, Constants constants, std::byte* buffer) {
  const Offsets& fields = layout_.offsets();
  const Slice& slice = layout_.shape().slice;
  slice.find_parts(row.spans, parts_);
  Id* const ids = fields.at<Id>(buffer, kInputIds, 0);
  if (!spec_.transform) {
    copier_.copy(row, parts_, ids, fields.at<i64>(buffer, kTargets, 0),
                 fields.at<i64>(buffer, kLabels, 0));
  }
  const Span* span = row.spans.data();
  i32 number = 0;
  for (const Part& part : parts_) {
    const PartSlots out{fields, buffer, part};
    if (spec_.transform) {
      out.merge<Id>(kInputIds, row, masked_ids_, [](Id, i64 id) { return static_cast<Id>(id); });
    }
    while (true) {
      const SegmentNumber numbers{number, static_cast<i32>(row_segment_) + number};
      if (span->end > part.begin) write_span<Id>(*span, numbers, constants, out);
      if (span->end >= part.end) break;  // The next part may start in this span too.
      ++span;
      number += span->starts_segment();
    }
    // Stored weights, `MaskedLM`, predict_bos and Megatron's rules change the values written above.
    // The compact form supports none of them, so they are not part of `write_span`.
    const auto ignore_unweighted = [&](i64 id, float weight) {
      return weight == 0 ? constants.ignore_index : id;
    };
    const auto replace = [](auto, auto value) { return value; };
    out.merge<i64>(kLabels, row, row.label_weights, ignore_unweighted);
    out.merge<i64>(kTargets, row, row.target_weights, ignore_unweighted);
    out.merge<float>(kLossWeights, row, row.target_weights, replace);
    out.merge<i64>(kLabels, row, masked_labels_, replace);
    // ESM divides by the sum of each row's mask, so an empty mask would make its weights NaN.
    if (spec_.transform && row.tokens == row.excluded + row.rounding) {
      out.set(kAttentionMask, row.first, row.first + 1, true);
    }
    const auto bos = [&] { return static_cast<i64>(*row.corpus->vocabulary().first_id); };
    for (const u32 slot : row.bos_labels) out.set(kLabels, slot, slot + 1, bos());
    for (const u32 slot : row.bos_targets) {
      out.set(kTargets, slot, slot + 1, bos());
      out.set(kLossWeights, slot, slot + 1, 1.0f);
    }
  }
  if (spec_.end_of_document) {
    spec_.end_of_document->apply<Id>({ids + row.first, row.tokens},
                                     fields.at<Id>(buffer, kPositionIds, row.first),
                                     fields.at<float>(buffer, kLossWeights, row.first));
  }
  if (i32* const source = fields.at<i32>(buffer, kSourceIds, index)) *source = row.row.source;
}

/// Call it after `write_row`, which finds the row's parts.
void BatchBuilder::write_document_numbers(const CutRow& row, std::byte* buffer) {
  numbers_.assign(layout_.shape().seq_len, -1);
  i64* slot = numbers_.data();
  for (const Piece& piece : row.pieces) {
    if (piece.start != kBlank) {
      const Ends& ends = *spec_.documents.at(static_cast<u64>(row.row.source));
      for (u64 at = piece.start, number = ends.first_above(at); at < piece.end(); ++number) {
        const u64 end = std::min(ends[number], piece.end());
        std::fill_n(slot + (at - piece.start), end - at, number);
        at = end;
      }
    }
    slot += piece.length;
  }
  for (const Part& part : parts_) {
    const PartSlots out{layout_.offsets(), buffer, part};
    out.merge<i64>(kDocumentNumbers, row, numbers_, [](i64, i64 number) { return number; });
  }
}

/// Call it after `write_row`, which finds the row's parts.
void BatchBuilder::write_pairs(const CutRow& row, u64 index, std::byte* buffer,
                               Scalars& counts) const {
  const Offsets& fields = layout_.offsets();
  if (float* const logp = fields.at<float>(buffer, kSideLogps, index)) {
    *logp = row.pair_sides.empty() ? 0 : row.pair_sides[0].logp;
    return;
  }
  if (!layout_.has(kPairIds)) return;
  const u64 first = 2 * counts.own_pairs;
  counts.own_pairs += row.pair_sides.size() / 2;
  if (float* const logps = fields.at<float>(buffer, kReferenceLogps, first)) {
    std::ranges::transform(row.pair_sides, logps, &PairSide::logp);
  }
  auto side = row.pair_sides.begin();
  for (const Part& part : parts_) {
    const PartSlots out{fields, buffer, part};
    out.set(kPairIds, part.begin, part.end, i32{-1});
    for (; side != row.pair_sides.end() && side->begin < part.end; ++side) {
      out.set(kPairIds, side->begin, side->end,
              static_cast<i32>(first + static_cast<u64>(side - row.pair_sides.begin())));
      if (side->end > part.end) break;  // The next part may have more of it.
    }
  }
}

/// The pairs that are not excluded. The plan tells that, without a read.
u64 BatchBuilder::count_pairs(const Rows& rows) const {
  u64 sides = 0;
  for (u64 i = 0; i < rows.size(); ++i) {
    for (const Piece& piece : rows.pieces(i)) {
      sides += corpus_of(rows.row(i), corpora_).count_excluded({piece.start, piece.start + 1}) == 0;
    }
  }
  return sides / 2;
}

void BatchBuilder::write_compact_row(const CutRow& row, u64 index, std::byte* buffer) {
  auto* const rows = reinterpret_cast<CompactRow*>(buffer + spec_.expansion().rows_offset);
  rows[index] = {static_cast<u32>(spans_.size()), row.row.source};
  auto segments = static_cast<u32>(row_segment_);
  for (const Span& span : row.spans) {
    segments += span.starts_segment();
    // The mask changes nothing. It shows the compiler that `end` fits in its 30 bits.
    spans_.push_back({span.end & 0x3fffffff, span.kind, segments - 1, 0});
  }
  rows[index + 1] = {static_cast<u32>(spans_.size()), Row::kFiller};
  copier_.copy_compact(row, buffer, &spans_[rows[index].first_span]);
}

void BatchBuilder::finish_segments(std::byte* buffer, Scalars& counts) const {
  const BatchShape& shape = layout_.shape();
  counts.segments = shape.max_segments.value_or(segments_.size());
  if (shape.max_segments) counts.max_seqlen = shape.seq_len;
  if (segments_.size() > counts.segments &&
      (layout_.has(kCuSeqlens) || layout_.has(kCuSeqlensUnpadded))) {
    throw ConfigError("max_segments is ", counts.segments, ", but this batch has ",
                      segments_.size(), " segments, padding included. Raise max_segments; it ",
                      "does not change the order, so a checkpoint still resumes.");
  }
  if (spec_.compact) {
    auto* const table = buffer + spec_.expansion().spans_offset;
    std::ranges::copy(spans_, reinterpret_cast<CompactSpan*>(table));
    return;
  }
  // Entries past the last segment, which max_segments can ask for, repeat the last one.
  const auto edge = [&](u64 i) {
    return i == 0 ? 0 : segments_[std::min(i, segments_.size()) - 1];
  };
  if (u32* const edges = layout_.offsets().at<u32>(buffer, kCuSeqlens, 0)) {
    for (u64 i = 0; i <= counts.segments; ++i) edges[i] = edge(i);
  }
  if (u32* const edges = layout_.offsets().at<u32>(buffer, kCuSeqlensUnpadded, 0)) {
    auto next = roundings_.begin();
    for (u32 i = 0, rounding = 0; i <= counts.segments; ++i) {
      edges[i] = edge(i) - rounding;
      if (next != roundings_.end() && next->first == i) rounding += next++->second;
    }
  }
}

}  // namespace tokenfeed
