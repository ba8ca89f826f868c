#pragma once

#include "corpus/corpus.h"
#include "fill/spec.h"
#include "stream/row_source.h"

namespace tokenfeed {

/// The `start` of a piece that stands for padding, and is never read.
inline constexpr u64 kBlank = u64{1} << 63;

/// One side of a planned row, cut into segments. All code that writes or counts fields works from a
/// `CutRow`.
struct CutRow {
  Row row;
  u32 first = 0;     ///< Its first slot in the flattened batch.
  u32 tokens = 0;    ///< How many of its slots hold pieces. The rest are padding.
  u32 excluded = 0;  ///< How many of those pieces' tokens are excluded, and so padding too.
  u32 rounding = 0;  ///< How many are the padding that pad_segments_to adds.
  const Corpus* corpus = nullptr;
  std::vector<Piece> pieces;  ///< Each lies within one span.
  std::vector<Span> spans;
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
  void add_without_excluded(Piece piece, bool is_isolated);
  void add_tokens(Piece piece) { append(piece, piece.continues ? Span::kContinued : Span::kEnded); }
  void append(Piece piece, Span::Kind kind);
  void add_documents(const Piece& piece);
  void weigh(u64 start, u64 side);

  const FillSpec& spec_;
  const std::vector<Corpus>& corpora_;
  CutRow row_;
  bool segment_is_due_ = true;  ///< Whether the next slot starts a segment.
  Scratch scratch_;
  std::vector<u64> edges_;
  std::vector<Pair> pairs_;
};

}  // namespace tokenfeed
