#include "plan/blocks/rounds.h"

#include <algorithm>

#include "base/error.h"

namespace tokenfeed {

// The order of rows depends on all of this function. A large source gets all the lanes that it may
// have, and full-sized blocks. A smaller one first gets smaller blocks, and then fewer lanes, so
// that its epoch still has 8 rounds: a change of seq_len passes over the rest of a round.
Grid grid_for(u64 num_tokens, const Order& order, u64 most_lanes) {
  constexpr u64 kRounds = 8;
  // Below this, lanes matter more than rounds. For a whole round, a model sees only as many places
  // of the source as there are lanes, and with 32 it learns sorted data markedly more slowly.
  constexpr u64 kEnoughLanes = 128;
  const u64 full = order.geometry.full_block_rows(order.seq_len);
  if (!order.shuffle) return {order.seq_len, 1, full};
  const u64 rows = ceil_div(num_tokens, order.seq_len);
  const u64 small = std::min(order.geometry.small_block_rows, full);
  const u64 useful = std::max(rows / (kRounds * small), std::min(kEnoughLanes, rows / small));
  const u64 lanes = std::bit_floor(std::clamp<u64>(useful, 1, most_lanes));
  // A source with less than two rounds is read as one, so that every batch samples all of it.
  if (rows <= 2 * lanes * small) return {order.seq_len, lanes, ceil_div(rows, lanes)};
  return {order.seq_len, lanes, std::clamp(rows / (kRounds * lanes), small, full)};
}

Rounds::Rounds(u64 num_tokens, const Grid& grid, u64 seq_len)
    : num_tokens_(num_tokens), grid_(grid), seq_len_(seq_len) {
  const u128 block_tokens = u128{grid.block_rows} * grid.seq_len;
  if (!Range{1, kMostLanes + 1}.contains(grid.lanes) || !std::has_single_bit(grid.lanes) ||
      block_tokens == 0 || block_tokens > u64{1} << 30 || num_tokens == 0) {
    throw StateError("the saved position is damaged. Load an earlier one.");
  }
  grid_rows_ = ceil_div(num_tokens, grid.seq_len);
  full_blocks_ = (grid_rows_ - 1) / (grid.lanes * grid.block_rows);
  full_rows_ = ceil_div(static_cast<u64>(block_tokens), seq_len);

  // Stretches differ by at most a row. The last is a long one, but may end in a short row.
  const u64 short_tail = grid_rows_ / grid.lanes - full_blocks_ * grid.block_rows;
  const u64 long_tails = std::max<u64>(grid_rows_ % grid.lanes, 1) - 1;
  tails_ = {Length{ceil_div(short_tail * grid.seq_len, seq_len), grid.lanes - 1 - long_tails},
            Length{ceil_div((short_tail + 1) * grid.seq_len, seq_len), long_tails},
            Length{rows_of(block(grid.lanes - 1, full_blocks_)), 1}};
  std::ranges::sort(tails_);
}

Range Rounds::block(u64 stretch, u64 index) const {
  const auto start_of = [this](u64 s) { return static_cast<u64>(u128{s} * grid_rows_ / lanes()); };
  const u64 first = start_of(stretch) + index * grid_.block_rows;
  const u64 end = is_last(index) ? start_of(stretch + 1) : first + grid_.block_rows;
  return {first * grid_.seq_len, std::min(end * grid_.seq_len, num_tokens_)};
}

u64 Rounds::rows_before(u64 round) const {
  u64 rows = std::min(round, full_blocks_) * lanes() * full_rows_;
  if (round > full_blocks_) {
    for (const Length& length : tails_) rows += length.rows * length.blocks;
  }
  return rows;
}

// The lanes are sorted with the longest blocks first, so those that run out are always the last.
Rounds::Turn Rounds::turn(u64 round, u64 row) const {
  u64 width = lanes();
  u64 passes = 0;
  for (const Length& length : is_last(round) ? tails_ : Lengths{Length{full_rows_, width}}) {
    const u64 rows = (length.rows - passes) * width;
    if (row < rows) {
      const u64 pass = passes + row / width;
      return {row % width, pass, width, length.rows - pass};
    }
    row -= rows;
    passes = length.rows;
    width -= length.blocks;
  }
  throw std::logic_error("a row lies beyond its round");
}

}  // namespace tokenfeed
