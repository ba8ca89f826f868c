#pragma once

#include "corpus/corpus.h"
#include "fill/spec.h"

namespace tokenfeed {

/// What a row that is not filler is read from.
inline const Corpus& corpus_of(const Row& row, const std::vector<Corpus>& corpora) {
  return row.excerpt != nullptr ? *row.excerpt : corpora[static_cast<u64>(row.source)];
}

/// The `start` of a piece that stands for excluded tokens, and is never read.
inline constexpr u64 kExcluded = u64{1} << 63;

/// One side of a planned row, cut into segments. All code that writes or counts fields works from a
/// `CutRow`.
struct CutRow {
  Row row;
  u32 first = 0;     ///< Its first slot in the flattened batch.
  u32 tokens = 0;    ///< How many of its slots hold pieces. The rest are padding.
  u32 excluded = 0;  ///< How many of those pieces' tokens are excluded, and so padding too.
  const Corpus* corpus = nullptr;
  std::vector<Piece> pieces;  ///< Each lies within one segment.
  /// A run of excluded tokens is a segment of padding here, even if documents are not isolated.
  /// That takes away its loss, and that of predicting it. But attention then still has all `tokens`
  /// slots as one segment, which `is_rejoined` says.
  std::vector<Segment> segments;
  bool is_rejoined = false;
  /// For each token, `label_weights` has the stored weight of predicting that token, and
  /// `target_weights` that of predicting its target. Both are empty if the corpus stores neither
  /// weights nor pairs, or if nothing needs them.
  std::vector<float> label_weights, target_weights;
  float logps = 0;  ///< The stored log-probability of this side of a pair.
};

/// Cuts rows into segments, one at a time. Every thread has its own.
class RowCutter {
 public:
  RowCutter(const FillSpec& spec, const std::vector<Corpus>& corpora)
      : spec_(spec), corpora_(corpora) {}

  /// Cuts row `index` of `rows`, or gives filler if there is no such row. The result is valid until
  /// the next call.
  const CutRow& cut(const Rows& rows, u64 index, u64 side);

 private:
  void add_piece(Piece piece, bool starts_segment);
  void add_without_excluded(Piece piece, bool starts_segment);
  void append(Piece piece, bool starts_segment);
  void add_documents(const Piece& piece);
  void weigh(u64 start, u64 side);

  const FillSpec& spec_;
  const std::vector<Corpus>& corpora_;
  CutRow row_;
  Scratch scratch_;
  std::vector<u64> edges_;
  std::vector<Pair> pairs_;
};

}  // namespace tokenfeed
