#include "plan/block_stream.h"

#include <utility>

#include "base/interrupt.h"
#include "corpus/boundaries.h"

namespace tokenfeed {

BlockStream::BlockStream(Corpus corpus, const Order& order, std::string_view name, u64 most_lanes)
    : corpus_(std::move(corpus)),
      order_(corpus_.size(), order, name, most_lanes),
      seq_len_(order.seq_len),
      is_dense_(order.packing == Packing::kDense) {}

// Only streams that have given no rows are cloned, so there are no blocks to copy.
std::unique_ptr<RowStream> BlockStream::clone(u64) const {
  return std::make_unique<BlockStream>(*this);
}

void BlockStream::append_last(const Cursor& cursor, i32 source, Rows& out) {
  release_before(cursor);
  append(cursor, source, out, true);
}

void BlockStream::release_before(const Cursor& cursor) {
  open_.erase(open_.begin(), open_.lower_bound({cursor.epoch, cursor.window}));
}

void BlockStream::append(const Cursor& cursor, i32 source, Rows& out, bool is_in_use) {
  const std::pair when(cursor.epoch, cursor.window);
  auto found = open_.find(when);
  if (found == open_.end()) {
    found =
        open_.emplace(when, OpenRound{order_.rounds_at(cursor), order_.stretches_at(cursor)}).first;
  }
  OpenRound& round = found->second;
  const Rounds::Turn turn = round.rounds.turn(cursor.window, cursor.window_row - 1);
  auto entry = round.blocks.find(turn.lane);
  if (entry == round.blocks.end()) {
    check_interrupt();
    const u64 stretch = round.stretches[turn.lane];
    Block opened{order_.block_at(cursor, stretch), order_.passes_at(cursor, stretch)};
    entry = round.blocks.emplace(turn.lane, std::move(opened)).first;
  }
  Block& block = entry->second;
  const bool is_scanned = is_dense_ && !corpus_.all_boundaries_stored();
  if (!block.is_fetched && (is_in_use || is_scanned)) fetch(block, out);
  if (is_dense_ && block.packed.pieces.empty()) {
    block.packed = pack_block(block.excerpt ? *block.excerpt : corpus_, block.tokens);
  }

  out.add_row({source, cursor.epoch, cursor.row - 1}, block.excerpt);
  const u64 row = block.passes(turn.pass);
  if (is_dense_) {
    out.add_pieces(block.packed.row(row));
  } else {
    const u64 start = block.tokens.begin + row * seq_len_;
    const u64 length = std::min(seq_len_, block.tokens.end - start);
    out.add_piece({start, static_cast<u32>(length), start + length < corpus_.size()});
  }
}

void BlockStream::fetch(Block& block, Rows& out) const {
  // The token after the block is the target of its last.
  const Range needed{block.tokens.begin, std::min(block.tokens.end + 1, corpus_.size())};
  if (corpus_.may_stall_in(needed)) {
    block.excerpt = std::make_shared<const Corpus>(corpus_.excerpt(needed));
    out.count_fetched(needed.size() * corpus_.type().width);
  } else {
    corpus_.will_need(needed);
  }
  block.is_fetched = true;
}

Packed BlockStream::pack_block(const Corpus& corpus, Range block) {
  find_edges(corpus, {block.begin + 1, block.end + 1}, scratch_, edges_);
  std::vector<Piece> pieces;
  pieces.reserve(edges_.size() + block.size() / seq_len_ + 1);
  u64 start = block.begin;
  const auto add_until = [&](u64 end, bool is_edge) {
    for (; start < end; start += pieces.back().length) {
      const u64 length = std::min(seq_len_, end - start);
      pieces.push_back({start, static_cast<u32>(length), !is_edge || start + length < end});
    }
  };
  for (const u64 edge : edges_) add_until(edge, true);
  add_until(block.end, false);
  return pack(Packing::kDense, std::move(pieces), seq_len_);
}

Tally BlockStream::audit() {
  Tally tally{.rows = ceil_div(corpus_.size(), seq_len_), .tokens = corpus_.size()};
  if (!is_dense_ || corpus_.size() == 0) return tally;
  const Rounds rounds = order_.rounds_at({});
  u64 document_start = 0;
  for (u64 stretch = 0; stretch < rounds.lanes(); ++stretch) {
    for (u64 index = 0; index < rounds.size(); ++index) {
      check_interrupt();
      const Range block = rounds.block(stretch, index);
      if (block.size() == 0) continue;
      tally.cuts += pack_block(corpus_, block).pieces.size();
      // Less the pieces that each document would be split into anyway.
      for (const u64 edge : edges_) {
        tally.cuts -= ceil_div(edge - std::exchange(document_start, edge), seq_len_);
      }
    }
  }
  return tally;
}

}  // namespace tokenfeed
