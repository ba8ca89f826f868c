#include "plan/blocks/block_stream.h"

#include <utility>

#include "base/interrupt.h"
#include "corpus/boundaries.h"
#include "plan/blocks/dense.h"

namespace tokenfeed {

// Mapped files leave nothing worth keeping, and their last blocks may not have been checked.
BlockStream::~BlockStream() {
  if (has_started_ && shelf_ != nullptr && corpus_.may_stall()) shelf_->put(std::move(open_));
}

std::unique_ptr<RowStream> BlockStream::clone(u64) const {
  return std::make_unique<BlockStream>(corpus_, order_, is_dense_, shelf_);
}

void BlockStream::append_last(const Cursor& cursor, i32 source, Rows& out) {
  expect_boundaries();  // Only `LaneRows` is told whether they are needed.
  release_before(cursor);
  append(cursor, source, out, true);
}

// The run may end before those rows are taken, and the next would then need the round again.
void BlockStream::release_before(const Cursor& cursor) {
  while (!open_.empty() && open_.begin()->first < std::pair(cursor.epoch, cursor.group) &&
         open_.begin()->second.use_count() == 1) {
    open_.erase(open_.begin());
  }
}

// It keeps the cursor's round and those after it, unless the cursor is far from them.
void BlockStream::start_from_shelf(const Cursor& cursor) {
  OpenRounds kept = shelf_->take();
  const auto next = kept.lower_bound({cursor.epoch, cursor.group});
  if (next == kept.end() || next->first > std::pair(cursor.epoch, cursor.group + 1)) return;
  open_.insert(next, kept.end());
  for (const auto& [when, round] : open_) {
    for (std::unique_ptr<Block>& block : round->blocks) {
      if (block == nullptr || block->excerpt == nullptr) continue;
      block->is_expected = block->has_come = false;
      if (block->excerpt->has_failed() || block->excerpt->reads().boundaries < reads_boundaries_) {
        round->num_held -= std::exchange(block, nullptr)->is_held;
      }
    }
  }
}

BlockStream::Found BlockStream::find(const Cursor& cursor) {
  if (!std::exchange(has_started_, true) && shelf_ != nullptr) start_from_shelf(cursor);
  const std::pair when(cursor.epoch, cursor.group);
  auto found = open_.find(when);
  // A round from the shelf has another grid if new weights came before its epoch began.
  if (found == open_.end() || found->second->grid != cursor.grid) {
    const auto fresh = std::make_shared<OpenRound>(
        OpenRound{cursor.grid, order_.rounds_at(cursor), order_.stretches_at(cursor), {}});
    fresh->blocks.resize(fresh->stretches.size());
    found = open_.insert_or_assign(when, fresh).first;
  }
  const std::shared_ptr<OpenRound>& round = found->second;
  const Rounds::Turn turn = round->rounds.turn(cursor.group, cursor.group_row - 1);
  std::unique_ptr<Block>& block = round->blocks[turn.lane];
  if (block == nullptr) {
    check_interrupt();
    const u64 stretch = round->stretches[turn.lane];
    block.reset(new Block{order_.block_at(cursor, stretch), order_.passes_at(cursor, stretch)});
  }
  return {round, *block, turn.pass};
}

u64 BlockStream::expect(const Cursor& cursor, bool is_in_use) {
  if (!corpus_.may_stall() || !(is_in_use || is_dense_)) return 0;
  return fetch(cursor, find(cursor), is_in_use);
}

u64 BlockStream::fetch(const Cursor& cursor, const Found& found, bool is_in_use) const {
  if (!corpus_.may_stall()) return 0;
  Block& block = found.block;
  const bool is_to_hold = is_in_use && !block.is_held && found.round->num_held < most_held_;
  if (is_to_hold || (is_dense_ && block.excerpt == nullptr && block.packed.items.empty())) {
    auto excerpt = std::make_unique<Excerpt>(Reads{is_to_hold, reads_boundaries_});
    const u32 group = excerpt->add_group(corpus_);
    Range tokens = block.tokens;
    // The token before a block tells whether a document starts with it.
    if (is_dense_ && tokens.begin > 0) --tokens.begin;
    order_.for_each_piece(cursor, tokens,
                          [&](Piece part) { excerpt->add(group, {part.start, part.end()}); });
    excerpt->start();
    block.excerpt = std::move(excerpt);
    block.is_held = is_to_hold;
    block.is_expected = block.has_come = false;
    found.round->num_held += is_to_hold;
  }
  return !std::exchange(block.is_expected, true) ? block.cost() : 0;
}

u64 BlockStream::append(const Cursor& cursor, i32 source, Rows& out, bool is_in_use) {
  const Found found = find(cursor);
  const auto& [round, block, pass] = found;
  const u64 unexpected = fetch(cursor, found, is_in_use);
  if (block.excerpt != nullptr && !block.has_come) {
    block.excerpt->wait();
    block.has_come = true;
    out.count_fetched(block.cost());
  }
  const Corpus& corpus = block.excerpt != nullptr ? block.excerpt->corpus(0) : corpus_;
  if (is_dense_ && block.packed.items.empty()) {
    const Packed<Piece> packed = pack_block(corpus, block.tokens);
    block.packed.items.reserve(packed.items.size());
    block.packed.row_starts.reserve(packed.num_rows());
    for (u64 i = 0; i < packed.num_rows(); ++i) block.packed.add_row_of(packed, block.passes(i));
  }
  if (!block.is_held) block.excerpt.reset();

  out.add_row({source, cursor.epoch, cursor.row - 1},
              block.is_held ? std::shared_ptr<const Corpus>(round, &corpus) : nullptr);
  if (is_dense_) {
    out.add_pieces(block.packed.row(pass));
  } else {
    const u64 start = block.tokens.begin + block.passes(pass) * seq_len_;
    order_.for_each_piece(cursor, {start, std::min(start + seq_len_, block.tokens.end)},
                          [&](const Piece& piece) { out.add_piece(piece); });
  }
  return unexpected;
}

Packed<Piece> BlockStream::pack_block(const Corpus& corpus, Range block) {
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
    BlockStream packer(corpus_, order_, true, nullptr);
    auto& [cuts, first_edge, last_edge] = counts[stretch];
    for (u64 index = 0; index < rounds.size(); ++index) {
      check_interrupt();
      const Range block = rounds.block(stretch, index);
      if (block.size() == 0) continue;
      cuts += packer.pack_block(corpus_, block).items.size();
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
