#include "stream/balancer.h"

#include <numeric>
#include <utility>

#include "base/interrupt.h"
#include "corpus/boundaries.h"
#include "stream/row_source.h"

namespace tokenfeed {

std::vector<u64> Balancer::sorted(const Rows& rows) {
  std::vector<u64> costs(rows.size()), indices(rows.size());
  const auto weigh = [&](u64 i) {
    check_interrupt();
    const Corpus& corpus = corpus_of(rows.row(i), corpora_);
    const std::span<const Piece> pieces = rows.pieces(i);
    // Unless pairs are packed, each side has `seq_len` slots of its own.
    costs[i] = corpus.has_pairs() && order_.packing == Packing::kSingle
                   ? cost_of(corpus, pieces.first(1)) + cost_of(corpus, pieces.last(1))
                   : cost_of(corpus, pieces);
  };
  // Only then does weighing a row read files; see `cost_of`. In order 2, rows have an excerpt.
  const bool reads = order_.packing == Packing::kConcat && !order_.has_blocks();
  if (const auto distant = std::ranges::find_if(corpora_, &Corpus::is_distant);
      reads && distant != corpora_.end()) {
    distant->read_each(rows.size(), weigh);
  } else {
    for (u64 i = 0; i < rows.size(); ++i) weigh(i);
  }
  std::iota(indices.begin(), indices.end(), u64{0});
  std::ranges::stable_sort(indices, std::greater(), [&](u64 i) { return costs[i]; });
  return indices;
}

u64 Balancer::cost_of(const Corpus& corpus, std::span<const Piece> pieces) const {
  u64 cost = 0;
  u64 padding = order_.seq_len;
  const auto add_segment = [&](u64 length) {
    cost += length * length;
    padding -= length;
  };
  for (const Piece& piece : pieces) {
    u64 start = piece.start;
    if (order_.packing == Packing::kConcat) {  // Only then can a piece hold several documents.
      Scratch scratch;
      std::vector<u64> edges;
      find_edges(corpus, {piece.start + 1, piece.end()}, scratch, edges);
      for (const u64 edge : edges) add_segment(edge - std::exchange(start, edge));
    }
    add_segment(round_up(piece.end() - start, order_.pad_segments_to));
  }
  return cost + padding * padding;
}

}  // namespace tokenfeed
