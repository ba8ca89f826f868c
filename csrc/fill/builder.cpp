#include "fill/builder.h"

#include <numeric>

#include "base/error.h"
#include "base/interrupt.h"

namespace tokenfeed {
namespace {

/// The `out` of `write_segment` on the host, which writes a whole range of slots at a time.
struct AllSlots {
  const Offsets& fields;
  void* buffer;

  template <class T>
  void set(Field field, u64 begin, u64 end, T value) const {
    if (T* const out = fields.at<T>(buffer, field, begin)) std::fill_n(out, end - begin, value);
  }

  template <class T>
  void count(Field field, u64 begin, u64 end, T first) const {
    if (T* const out = fields.at<T>(buffer, field, begin)) {
      first == 0 ? count_from_zero(out, end - begin) : std::iota(out, out + (end - begin), first);
    }
  }
};

void ignore_unweighted(i64* field, std::span<const float> weights) {
  if (field == nullptr) return;
  for (u64 i = 0; i < weights.size(); ++i) field[i] = weights[i] == 0 ? kIgnore : field[i];
}

/// How many of a row's slots from `begin` up to `end` have a weight above zero.
u64 count_weighted(const std::vector<float>& weights, i64 begin, i64 end) {
  if (weights.empty() || begin == end) return static_cast<u64>(end - begin);
  return static_cast<u64>(end - begin - std::count(&weights[0] + begin, &weights[0] + end, 0.0f));
}

void count_losses(const CutRow& row, Scalars& counts) {
  for (const Segment& segment : row.segments) {
    counts.num_labels += count_weighted(row.label_weights, segment.labels_begin() - row.first,
                                        segment.end - row.first);
    counts.num_targets += count_weighted(row.target_weights, segment.begin - row.first,
                                         segment.targets_end() - row.first);
  }
}

bool is_cut_before_loss(const CutRow& row) {
  return !row.label_weights.empty() && row.excluded == 0 && row.pieces.back().continues &&
         std::ranges::all_of(row.label_weights, [](float weight) { return weight == 0; });
}

}  // namespace

Counts BatchBuilder::fill(const BatchPlan& plan, std::byte* buffer) {
  const BatchShape& shape = layout_.shape();
  Counts counts{.rows = plan.rows.size(), .width = shape.seq_len * shape.sides};
  for (u64 side = 0; side < shape.sides; ++side) {
    fill_side(plan, side, buffer + side * layout_.side_bytes(), counts);
  }
  if (copier_.take_negative_id()) counts.hazards |= kNegativeId;
  // Whoever asks for num_labels divides by it, and so can see that it is zero.
  if (spec_.transform && spec_.transform->rate() > 0 && layout_.has(kLabels) &&
      !layout_.has(kNumLabels) && counts.tokens > 0 && counts.sides[0].num_labels == 0) {
    counts.hazards |= kNothingMasked;
  }
  counts.used_bytes = spec_.bytes_with(segments_.size());
  return counts;
}

void BatchBuilder::fill_side(const BatchPlan& plan, u64 side, std::byte* buffer, Counts& counts) {
  Scalars& scalars = counts.sides[side];
  segments_.clear();
  if (side == 0) copier_.expect(plan.rows, 0, false);
  for (u64 index = 0; index < layout_.shape().batch_size; ++index) {
    check_interrupt();
    if (side == 0) copier_.expect(plan.rows, index + 1, true);
    const CutRow& row = cutter_.cut(plan.rows, index, side);
    u32 begin = row.first;
    for (const Segment& segment : row.segments) {
      if (row.is_rejoined && segment.end < row.first + row.tokens) continue;
      // The mask changes nothing. It shows the compiler that `end` fits in its 30 bits.
      segments_.push_back({segment.end & 0x3fffffff, segment.kind, 0});
      scalars.max_seqlen = std::max<u64>(scalars.max_seqlen, segment.end - begin);
      begin = segment.end;
    }
    if (spec_.transform) scalars.num_labels += mask(row);
    if (!spec_.transform && spec_.counts_global_batch()) count_losses(row, scalars);
    if (spec_.compact) {
      write_compact_row(row, index, buffer);
    } else if (layout_.shape().wide_ids) {
      write_row(row, index, spec_.pad_ids[side], buffer);
    } else {
      write_row(row, index, static_cast<i32>(spec_.pad_ids[side]), buffer);
    }
    if (is_cut_before_loss(row)) counts.hazards |= kCutBeforeLoss;
    counts.tokens += row.tokens - row.excluded;
    if (row.row.ragged) counts.width = row.tokens;
  }
  for (u64 index = 0; index < plan.other_ranks.size(); ++index) {
    check_interrupt();
    const CutRow& row = cutter_.cut(plan.other_ranks, index, side);
    if (spec_.transform) scalars.num_labels += mask(row);
    if (!spec_.transform) count_losses(row, scalars);
  }
  finish_segments(buffer, scalars);
}

/// Masks the row into `masked_ids_` and `masked_labels_`, and returns how many labels it got.
u64 BatchBuilder::mask(const CutRow& row) {
  masked_ids_.resize(row.tokens);
  masked_labels_.resize(row.tokens);
  if (row.tokens == 0) return 0;
  copier_.copy(row, masked_ids_.data(), nullptr, nullptr);
  return spec_.transform->apply(row.row, masked_ids_, row.label_weights, masked_labels_.data());
}

template <class Id>
void BatchBuilder::write_row(const CutRow& row, u64 index, Id pad_id, std::byte* buffer) {
  const Offsets& fields = layout_.offsets();
  Id* const ids = fields.at<Id>(buffer, kInputIds, row.first);
  i64* const targets = fields.at<i64>(buffer, kTargets, row.first);
  i64* const labels = fields.at<i64>(buffer, kLabels, row.first);
  float* const weights = fields.at<float>(buffer, kLossWeights, row.first);
  const AllSlots out{fields, buffer};

  if (!spec_.transform) {
    copier_.copy(row, ids, targets, labels);
  } else if (ids != nullptr) {
    std::ranges::transform(masked_ids_, ids, [](i64 id) { return static_cast<Id>(id); });
  }
  i32 number = 0;
  const auto first_position = static_cast<Id>(spec_.first_position);
  for (const Segment& segment : row.segments) {
    write_segment(segment, number++, pad_id, first_position, out);
  }
  out.set(kSourceIds, index, index + 1, row.row.source);
  out.set(kReferenceLogps, index, index + 1, row.logps);

  // Exclusions, stored weights, `MaskedLM` and Megatron's rules change the values written above.
  // The compact form supports none of them, so they are not part of `write_segment`.
  if (row.is_rejoined) {
    const u64 end = row.first + row.tokens;
    out.count(kPositionIds, row.first, end, first_position);
    out.set(kSegmentIds, row.first, end, i32{0});
    out.set(kSegmentIds, end, row.segments.back().end, i32{1});
  }
  ignore_unweighted(labels, row.label_weights);
  ignore_unweighted(targets, row.target_weights);
  if (weights != nullptr) std::ranges::copy(row.target_weights, weights);
  if (spec_.transform && labels != nullptr) std::ranges::copy(masked_labels_, labels);
  if (spec_.end_of_document) {
    Id* const positions = fields.at<Id>(buffer, kPositionIds, row.first);
    spec_.end_of_document->apply<Id>({ids, row.tokens}, positions, weights);
  }
}

void BatchBuilder::write_compact_row(const CutRow& row, u64 index, std::byte* buffer) {
  auto* const rows = reinterpret_cast<CompactRow*>(buffer + spec_.expansion().rows_offset);
  const u64 first = segments_.size() - row.segments.size();
  rows[index] = {static_cast<u32>(first), row.row.source};
  rows[index + 1] = {static_cast<u32>(segments_.size()), Row::kFiller};
  copier_.copy_compact(row, buffer, &segments_[first]);
}

void BatchBuilder::finish_segments(std::byte* buffer, Scalars& counts) const {
  const BatchShape& shape = layout_.shape();
  counts.segments = shape.max_segments.value_or(segments_.size());
  if (shape.max_segments) counts.max_seqlen = shape.seq_len;
  if (layout_.has(kCuSeqlens) && segments_.size() > counts.segments) {
    throw ConfigError("max_segments is ", counts.segments, ", but this batch has ",
                      segments_.size(), " segments, padding included. Raise max_segments; it ",
                      "does not change the order, so a checkpoint still resumes.");
  }
  if (spec_.compact) {
    auto* const table = buffer + spec_.expansion().segments_offset;
    std::ranges::copy(segments_, reinterpret_cast<CompactSegment*>(table));
  } else if (u32* const edges = layout_.offsets().at<u32>(buffer, kCuSeqlens, 0)) {
    for (u64 i = 0; i <= counts.segments; ++i) {
      edges[i] = segment_edge(segments_.data(), segments_.size(), i);
    }
  }
}

}  // namespace tokenfeed
