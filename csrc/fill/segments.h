#pragma once

#include "corpus/corpus.h"
#include "corpus/crop.h"
#include "fill/spec.h"
#include "stream/row_source.h"

namespace tokenfeed {

/// The `start` of a piece that stands for padding, and is never read.
inline constexpr u64 kBlank = u64{1} << 63;

/// Where one side of a preference pair lies in the flattened batch.
struct PairSide {
  u32 begin;
  u32 end;
  float logp;  ///< The stored one.
};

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
  /// Those that are not excluded, in order. It is filled together with the weights.
  std::vector<PairSide> pair_sides;
  /// With predict_bos, the slots whose target is BOS, and those whose label is.
  std::vector<u32> bos_targets, bos_labels;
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
  void add_crop(const Crop& crop, bool is_isolated);
  void add_run(Piece piece, bool is_isolated);
  void add_without_excluded(Piece piece, bool is_isolated);
  void add_tokens(Piece piece) { append(piece, piece.continues ? Span::kContinued : Span::kEnded); }
  void append(Piece piece, Span::Kind kind);
  void add_documents(const Piece& piece);
  void note_start(u64 position);
  void note_end(const Piece& piece);
  void find_pair_sides(std::span<const Piece> planned, Range own);
  void weigh();

  const FillSpec& spec_;
  const std::vector<Corpus>& corpora_;
  CutRow row_;
  bool segment_is_due_ = true;  ///< Whether the next slot starts a segment.
  bool span_is_due_ = false;    ///< Whether it starts a span, even within a segment.
  bool predicts_bos_ = false;
  std::vector<Range> prompts_;  ///< For each of `pair_sides`, its prompt's slots in the row.
  Scratch scratch_;
  std::vector<u64> edges_;
  std::vector<Pair> pairs_;
};

}  // namespace tokenfeed
