#include "plan/blocks/block_stream.h"

#include <utility>

#include "base/interrupt.h"
#include "corpus/boundaries.h"
#include "plan/blocks/dense.h"

namespace tokenfeed {

std::unique_ptr<RowStream> BlockStream::clone(u64) const {
  return std::make_unique<BlockStream>(corpus_, order_, is_dense_);
}

void BlockStream::append_last(const Cursor& cursor, i32 source, Rows& out) {
  release_before(cursor);
  append(cursor, source, out, true);
}

void BlockStream::release_before(const Cursor& cursor) {
  open_.erase(open_.begin(), open_.lower_bound({cursor.epoch, cursor.group}));
}

BlockStream::OpenRound& BlockStream::round_at(const Cursor& cursor) {
  const std::pair when(cursor.epoch, cursor.group);
  if (const auto found = open_.find(when); found != open_.end()) return found->second;
  OpenRound round{order_.rounds_at(cursor), order_.stretches_at(cursor), {}};
  round.blocks.resize(round.stretches.size());
  return open_.emplace(when, std::move(round)).first->second;
}

std::pair<BlockStream::Block&, u64> BlockStream::find(const Cursor& cursor) {
  OpenRound& round = round_at(cursor);
  const auto [lane, pass, width, passes_left] =
      round.rounds.turn(cursor.group, cursor.group_row - 1);
  if (round.blocks[lane] == nullptr) {
    check_interrupt();
    const u64 stretch = round.stretches[lane];
    round.blocks[lane].reset(
        new Block{order_.block_at(cursor, stretch), order_.passes_at(cursor, stretch)});
  }
  return {*round.blocks[lane], pass};
}

u64 BlockStream::expect(const Cursor& cursor, bool is_in_use) {
  if (!corpus_.may_stall() || !(is_in_use || is_dense_)) return 0;
  return fetch(cursor, find(cursor).first, is_in_use);
}

u64 BlockStream::fetch(const Cursor& cursor, Block& block, bool is_in_use) const {
  // A block that is not in use is read only to pack it.
  const bool is_due =
      is_in_use ? !block.is_in_use : is_dense_ && !block.coming && block.packed.pieces.empty();
  if (!is_due) return 0;
  block.is_in_use = is_in_use;
  const u64 replaced = block.coming ? block.coming->bytes() : 0;
  const Reads reads{.ids = is_in_use, .boundaries = reads_boundaries_};
  Range tokens = block.tokens;
  // The token before a block tells whether a document starts with it.
  if (is_dense_ && tokens.begin > 0) --tokens.begin;
  std::vector<Range> parts;
  order_.for_each_piece(cursor, tokens,
                        [&](Piece part) { parts.push_back({part.start, part.end()}); });
  return block.coming.emplace(corpus_, parts, reads).bytes() - replaced;
}

void BlockStream::append(const Cursor& cursor, i32 source, Rows& out, bool is_in_use) {
  const auto [block, pass] = find(cursor);
  fetch(cursor, block, is_in_use);
  if (block.coming) {
    block.excerpt = block.coming->take();
    out.count_fetched(block.coming->bytes());
    block.coming.reset();
  }
  if (is_dense_ && block.packed.pieces.empty()) {
    const Packed packed = pack_block(block.excerpt ? *block.excerpt : corpus_, block.tokens);
    block.packed.pieces.reserve(packed.pieces.size());
    block.packed.row_starts.reserve(packed.num_rows());
    for (u64 i = 0; i < packed.num_rows(); ++i) block.packed.add_row(packed.row(block.passes(i)));
  }
  if (!block.is_in_use) block.excerpt.reset();

  out.add_row({source, cursor.epoch, cursor.row - 1}, block.excerpt);
  if (is_dense_) return out.add_pieces(block.packed.row(pass));
  const u64 start = block.tokens.begin + block.passes(pass) * seq_len_;
  order_.for_each_piece(cursor, {start, std::min(start + seq_len_, block.tokens.end)},
                        [&](const Piece& piece) { out.add_piece(piece); });
}

Packed BlockStream::pack_block(const Corpus& corpus, Range block) {
  find_edges(corpus, {block.begin, block.end + 1}, scratch_, edges_);
  bool is_tail = edges_.empty() || edges_.front() != block.begin;
  if (!is_tail) edges_.erase(edges_.begin());
  std::vector<Piece> pieces;
  pieces.reserve(edges_.size() + block.size() / seq_len_ + 1);
  u64 start = block.begin;
  const auto add_until = [&](u64 end, bool is_edge) {
    for (; start < end; start += pieces.back().length) {
      const u64 length = std::min(seq_len_, end - start);
      const bool continues = !is_edge || start + length < end;
      pieces.push_back({start, static_cast<u32>(length), continues, is_tail});
      is_tail = continues;
    }
  };
  for (const u64 edge : edges_) add_until(edge, true);
  add_until(block.end, false);
  return pack_dense(std::move(pieces), seq_len_);
}

Tally BlockStream::audit() {
  Tally tally{.rows = ceil_div(corpus_.size(), seq_len_), .tokens = corpus_.size()};
  if (!is_dense_ || corpus_.size() == 0) return tally;
  const Rounds rounds = order_.rounds_at({});
  // The cuts are all the pieces, less those that each document would be split into anyway.
  struct Count {
    u64 cuts = 0;  ///< Not yet less the pieces of the document that ends at `first_edge`.
    u64 first_edge = 0, last_edge = 0;
  };
  std::vector<Count> counts(rounds.lanes());
  corpus_.read_each(counts.size(), [&](u64 stretch) {
    BlockStream packer(corpus_, order_, true);
    auto& [cuts, first_edge, last_edge] = counts[stretch];
    for (u64 index = 0; index < rounds.size(); ++index) {
      check_interrupt();
      const Range block = rounds.block(stretch, index);
      if (block.size() == 0) continue;
      cuts += packer.pack_block(corpus_, block).pieces.size();
      for (const u64 edge : packer.edges_) {
        if (first_edge == 0) first_edge = last_edge = edge;
        cuts -= ceil_div(edge - std::exchange(last_edge, edge), seq_len_);
      }
    }
  });
  u64 document_start = 0;
  for (const auto& [cuts, first_edge, last_edge] : counts) {
    tally.cuts += cuts;
    if (first_edge == 0) continue;
    tally.cuts -= ceil_div(first_edge - std::exchange(document_start, last_edge), seq_len_);
  }
  return tally;
}

}  // namespace tokenfeed
