#pragma once

#include <optional>
#include <span>
#include <vector>

#include "corpus/corpus.h"
#include "fill/end_of_document.h"
#include "fill/expand.h"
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
  std::vector<i64> pad_ids;  ///< By side.
  Segments segments = Segments::kWholeRow;
  std::optional<MaskedLM> transform;
  std::optional<EndOfDocument> end_of_document;
  /// If set, blocks hold tokens of this type and a table of segments, and are expanded elsewhere.
  std::optional<TokenType> compact;

  u64 block_bytes() const;
  /// How much of a block is in use, if its last side has so many segments.
  u64 bytes_with(u64 count) const;
  Expansion expansion() const;

  bool counts_global_batch() const {
    return layout.has(Field::kNumTargets) || layout.has(Field::kNumLabels);
  }
};

/// The fields that are plain numbers. Each holds only if it was chosen.
struct Scalars {
  u64 segments = 0;
  u64 max_seqlen = 0;
  u64 num_targets = 0;
  u64 num_labels = 0;
};

/// What is known about a batch besides its tensors.
struct Counts {
  u64 rows = 0;
  u64 tokens = 0;
  u64 width = 0;  ///< The slots in a row: seq_len on each side, unless the row is ragged.
  u64 used_bytes = 0;
  std::array<Scalars, kMostSides> sides{};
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
    bool weighted = false;  ///< If so, `token_weights_` and `target_weights_` are the row's.
    float logps = 0;
  };

  void fill_side(const BatchPlan& plan, u64 side, std::byte* block, Counts& counts);
  const std::byte* prefetch(const Rows& rows, u64 index, bool may_defer) const;
  Cut cut(const Rows& rows, u64 index, u64 side);
  void cut_at_documents(Cut& row);
  void weigh(Cut& row, u64 side);
  const Corpus& corpus_of(const Cut& row) const;
  bool ends_without_target(const Cut& row, u64 piece) const;

  template <class Id>
  void write_row(const Cut& row, u64 index, i64 pad_id, std::byte* block, Scalars& counts);
  void gather_row(const Cut& row, u64 index, std::byte* block, Scalars& counts);
  template <class Id>
  void copy_tokens(const Cut& row, Id* ids, i64* targets, i64* labels);
  void check_ids(const Corpus& corpus, Range range, const std::byte* tokens) const;
  u64 corrupt(const Cut& row);
  void count_losses(const Cut& row, Scalars& counts) const;
  void finish_segments(std::byte* block, Scalars& counts) const;

  const FillSpec& spec_;
  const BlockLayout& layout_;
  const std::vector<Corpus>& corpora_;
  bool isolated_;
  bool reads_weights_;
  const std::byte* next_row_ = nullptr;  ///< To be prefetched while this row is copied.
  Scratch scratch_;
  std::vector<u64> edges_;
  std::vector<Piece> pieces_;
  std::vector<Pair> pairs_;
  std::vector<float> token_weights_;
  std::vector<float> target_weights_;
  std::vector<i32> segment_ends_;
  std::vector<i64> corrupted_ids_;
  std::vector<i64> corrupted_labels_;
};

}  // namespace tokenfeed
