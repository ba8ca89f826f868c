#pragma once

#include <optional>
#include <span>
#include <vector>

#include "corpus/corpus.h"
#include "fill/fields.h"
#include "fill/masked_lm.h"
#include "stream/batcher.h"

namespace tokenfeed {

/// What a row's segments are, apart from its padding.
enum class Segments {
  kWholeRow,
  kPieces,
  kDocuments,  ///< Pieces that have still to be cut where documents end.
};

struct FillSpec {
  BlockLayout layout;
  i64 pad_id = 0;
  Segments segments = Segments::kWholeRow;
  std::optional<MaskedLM> transform;

  bool counts_global_batch() const {
    return layout.has(Field::kNumTargets) || layout.has(Field::kNumLabels);
  }
};

/// What is known about a batch besides its tensors. The last four hold only if their field was
/// chosen.
struct Counts {
  u64 rows = 0;
  u64 tokens = 0;
  u64 width = 0;  ///< seq_len, unless the row is ragged.
  u64 segments = 0;
  u64 max_seqlen = 0;
  u64 num_targets = 0;
  u64 num_labels = 0;
};

/// Turns planned rows into fields, writing every element of each. Every thread has its own.
class Filler {
 public:
  Filler(const FillSpec& spec, const std::vector<Corpus>& corpora);

  Counts fill(const BatchPlan& plan, std::byte* block);

 private:
  /// A row, cut into pieces as finely as the fields need.
  struct Cut {
    Row row;
    std::span<const Piece> pieces;
    u64 tokens = 0;
  };

  Cut cut(const Rows& rows, u64 index);
  const Corpus& corpus_of(const Cut& row) const;
  bool ends_without_target(const Cut& row, u64 piece) const;

  template <class Id>
  void write_row(const Cut& row, u64 index, std::byte* block, Counts& counts);
  template <class Id>
  void copy_tokens(const Cut& row, Id* ids, i64* targets, i64* labels);
  void check_ids(const Corpus& corpus, Range range, const std::byte* tokens) const;
  u64 corrupt(const Cut& row);
  void count_losses(const Cut& row, Counts& counts) const;
  void finish_segments(std::byte* block, Counts& counts) const;

  const FillSpec& spec_;
  const BlockLayout& layout_;
  const std::vector<Corpus>& corpora_;
  bool isolated_;
  Scratch scratch_;
  std::vector<u64> edges_;
  std::vector<Piece> pieces_;
  std::vector<i32> segment_ends_;
  std::vector<i64> corrupted_ids_;
  std::vector<i64> corrupted_labels_;
};

}  // namespace tokenfeed
