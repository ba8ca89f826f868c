#include <numeric>
#include <utility>

#include "base/interrupt.h"
#include "corpus/boundaries.h"
#include "stream/batcher.h"

namespace tokenfeed {
namespace {

/// The sum of the squared lengths of the row's segments, with its documents isolated.
u64 cost_of(const Corpus& corpus, std::span<const Piece> pieces, const Order& order) {
  u64 cost = 0;
  u64 padding = order.seq_len;
  const auto add_segment = [&](u64 length) {
    cost += length * length;
    padding -= length;
  };
  for (const Piece& piece : pieces) {
    u64 start = piece.start;
    if (order.packing == Packing::kConcat) {  // Only then can a piece hold several documents.
      Scratch scratch;
      std::vector<u64> edges;
      find_edges(corpus, {piece.start + 1, piece.end()}, scratch, edges);
      for (const u64 edge : edges) add_segment(edge - std::exchange(start, edge));
    }
    add_segment(round_up(piece.end() - start, order.pad_segments_to));
  }
  return cost + padding * padding;
}

}  // namespace

std::vector<u64> sorted_by_cost(const Rows& rows, const std::vector<Corpus>& corpora,
                                const Balance& balance) {
  const Order& order = balance.order;
  std::vector<u64> costs(rows.size()), indices(rows.size());
  const auto weigh = [&](u64 i) {
    check_interrupt();
    const Corpus& corpus = corpus_of(rows.row(i), corpora);
    const std::span<const Piece> pieces = rows.pieces(i);
    if (balance.by_length) {
      costs[i] = std::ranges::max(pieces, {}, &Piece::length).length;
    } else if (corpus.has_pairs() && order.packing == Packing::kSingle) {
      // Unless pairs are packed, each side has `seq_len` slots of its own.
      costs[i] = cost_of(corpus, pieces.first(1), order) + cost_of(corpus, pieces.last(1), order);
    } else {
      costs[i] = cost_of(corpus, pieces, order);
    }
  };
  // Only then does weighing a row read files; see `cost_of`. In order 2, rows have an excerpt.
  const bool reads = order.packing == Packing::kConcat && !order.has_blocks();
  if (const auto distant = std::ranges::find_if(corpora, &Corpus::is_distant);
      reads && distant != corpora.end()) {
    distant->read_each(rows.size(), weigh);
  } else {
    for (u64 i = 0; i < rows.size(); ++i) weigh(i);
  }
  std::iota(indices.begin(), indices.end(), u64{0});
  std::ranges::stable_sort(indices, std::greater(), [&](u64 i) { return costs[i]; });
  return indices;
}

}  // namespace tokenfeed
