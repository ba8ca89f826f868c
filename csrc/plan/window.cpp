#include "plan/window.h"

#include "base/error.h"
#include "plan/permutation.h"

namespace tokenfeed {

WindowPlanner::WindowPlanner(const Corpus& corpus, const Order& order, std::string_view name)
    : corpus_(corpus),
      order_(order),
      finder_(corpus),
      deal_key_(order.key(name, "deal")),
      piece_key_(order.key(name, "pieces")),
      num_chunks_(ceil_div(corpus.size(), order.geometry.chunk_tokens)) {
  const Geometry& sizes = order.geometry;
  const u64 window_tokens = std::max(sizes.window_tokens, sizes.window_rows * order.seq_len);
  num_windows_ = ceil_div(num_chunks_, ceil_div(window_tokens, sizes.chunk_tokens));
}

Window WindowPlanner::plan(u64 window) {
  Window planned;
  std::vector<Piece> pieces;
  const auto add_chunk = [&](u64 chunk) {
    const u64 size = order_.geometry.chunk_tokens;
    collect({chunk * size, std::min((chunk + 1) * size, corpus_.size())}, pieces, planned);
  };
  if (order_.shuffle) {
    for (u64 first = 0; first < num_chunks_; first += num_windows_) {
      const u64 turn = below(deal_key_.bits(first), num_windows_);
      const u64 chunk = first + (window + turn) % num_windows_;
      if (chunk < num_chunks_) add_chunk(chunk);
    }
    shuffle(std::span(pieces), piece_key_.with(window));
  } else {
    const auto first_of = [&](u64 w) { return u128{num_chunks_} * w / num_windows_; };
    const auto end = static_cast<u64>(first_of(window + 1));
    for (auto chunk = static_cast<u64>(first_of(window)); chunk < end; ++chunk) add_chunk(chunk);
  }
  for (const Piece& piece : pieces) planned.tally.tokens += piece.length;
  planned.packed = pack(order_.packing, std::move(pieces), order_.seq_len);
  planned.tally.rows = planned.packed.num_rows();
  return planned;
}

void WindowPlanner::collect(Range chunk, std::vector<Piece>& pieces, Window& window) {
  const u64 seq_len = order_.seq_len;
  const auto add_piece = [&](u64 start, u64 document_end) {
    const u64 length = std::min(seq_len, document_end - start);
    pieces.push_back({start, static_cast<u32>(length), start + length < document_end});
  };
  const std::vector<u64> edges = finder_.edges_around(chunk);
  for (u64 i = 0; i + 1 < edges.size(); ++i) {
    const Range document{edges[i], edges[i + 1]};
    const bool starts_here = document.begin >= chunk.begin;
    if (document.size() <= seq_len) {
      if (starts_here) add_piece(document.begin, document.end);
    } else if (order_.overflow == Overflow::kSplit) {
      const u64 earlier = starts_here ? 0 : ceil_div(chunk.begin - document.begin, seq_len);
      for (u64 start = document.begin + earlier * seq_len;
           start < std::min(document.end, chunk.end); start += seq_len) {
        add_piece(start, document.end);
      }
    } else if (starts_here) {
      if (order_.overflow == Overflow::kError) {
        throw ShardError(describe_overflow(document), "raise seq_len, or set overflow to ",
                         "\"split\", \"truncate\" or \"drop\".");
      }
      if (!window.first_loss) window.first_loss = document;
      if (order_.overflow == Overflow::kTruncate) {
        add_piece(document.begin, document.end);
        window.tally.truncated_tokens += document.size() - seq_len;
      } else {
        window.tally.dropped_tokens += document.size();
      }
    }
  }
}

std::string WindowPlanner::describe_overflow(Range document) const {
  const Extent place = corpus_.locate(document.begin);
  return message(place.shard.file->path(), ": the document at token ", place.tokens.begin, " has ",
                 document.size(), " tokens, more than seq_len=", std::to_string(order_.seq_len));
}

}  // namespace tokenfeed
