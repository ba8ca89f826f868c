#pragma once

#include "fill/tokens.h"
#include "stream/batcher.h"

namespace tokenfeed {

/// Things in a batch that are allowed, but seldom meant. Each is one bit of a batch's `hazards`,
/// and _run/hazards.py has a warning for each.
enum Hazard : u32 {
  kNegativeId = 1,
  kCutBeforeLoss = 2,  ///< A row is full before it reaches any token that has loss.
};
/// The name of each bit, from the lowest up.
inline constexpr std::string_view kHazards[]{"negative id", "cut before loss"};

/// The fields that are plain numbers. A member's value means nothing unless its field was chosen.
struct Scalars {
  u64 segments = 0;  ///< One less than the length of cu_seqlens.
  u64 max_seqlen = 0;
  u64 num_targets = 0;
  u64 num_labels = 0;
  u64 num_pairs = 0;
  double num_items = 0;
  u64 own_pairs = 0;  ///< The length of reference_logps.
};

/// What is known about a batch besides its tensors.
struct Counts {
  u64 rows = 0;
  u64 tokens = 0;
  /// The slots in a row, on all its sides together. For a ragged row, its number of tokens.
  u64 width = 0;
  u64 used_bytes = 0;
  u32 hazards = 0;  ///< A bit for each `Hazard` that the batch has.
  std::array<Scalars, kMostSides> sides{};
};

/// Writes the fields of a planned batch into a buffer. It writes every element, so the buffer
/// needn't be cleared first. Every thread has its own builder.
class BatchBuilder {
 public:
  BatchBuilder(const FillSpec& spec, const std::vector<Corpus>& corpora)
      : spec_(spec),
        seq_len_(spec.layout.shape().seq_len),
        corpora_(corpora),
        layout_(spec_.layout),
        cutter_(spec_, corpora),
        copier_(spec_) {}
  BatchBuilder(const BatchBuilder&) = delete;

  Counts fill(const BatchPlan& plan, std::byte* buffer);

 private:
  u64 trimmed_length(const BatchPlan& plan) const;
  void fill_side(const BatchPlan& plan, u64 side, std::byte* buffer, Counts& counts);
  void list_segments(const CutRow& row, Scalars& counts);
  template <class Id>
  void write_row(const CutRow& row, u64 index, Constants constants, std::byte* buffer);
  void write_document_numbers(const CutRow& row, std::byte* buffer);
  void write_pairs(const CutRow& row, u64 index, std::byte* buffer, Scalars& counts) const;
  u64 count_pairs(const Rows& rows) const;
  void write_compact_row(const CutRow& row, u64 index, std::byte* buffer);
  u64 mask(const CutRow& row);
  void finish_segments(std::byte* buffer, Scalars& counts) const;

  FillSpec spec_;  ///< A copy, whose layout is that of the latest batch.
  u64 seq_len_;    ///< Before any trimming.
  const std::vector<Corpus>& corpora_;
  const BufferLayout& layout_;
  RowCutter cutter_;
  TokenCopier copier_;
  std::vector<u32> segments_;  ///< Where the segments of the current side end, so far.
  u64 row_segment_ = 0;        ///< The index of the latest row's first one.
  /// The index of each of those segments that pad_segments_to has made longer, and by how much.
  std::vector<std::pair<u64, u32>> roundings_;
  std::vector<CompactSpan> spans_;  ///< Of a compact batch, so far.
  std::vector<Part> parts_;         ///< Of the latest row.
  /// The latest row's ids and labels, as `MaskedLM` made them.
  std::vector<i64> masked_ids_, masked_labels_;
  std::vector<i64> numbers_;  ///< The latest row's document_numbers.
};

}  // namespace tokenfeed
