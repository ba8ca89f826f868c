#include "plan/blocks/block_order.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace tokenfeed {

BlockOrder::BlockOrder(u64 num_tokens, const Order& order, std::string_view name, u64 most_lanes)
    : num_tokens_(num_tokens),
      seq_len_(order.seq_len),
      shuffle_(order.shuffle),
      fresh_grid_(grid_for(num_tokens, order, most_lanes)),
      blocks_key_(order.key(name, "blocks")),
      lanes_key_(order.key(name, "lanes")),
      passes_key_(order.key(name, "passes")),
      rotation_(num_tokens, order, name) {}

Rounds BlockOrder::rounds_at(const Cursor& cursor) const {
  const Rounds rounds(num_tokens_, cursor.grid.lanes > 0 ? cursor.grid : fresh_grid_, seq_len_);
  if (cursor.group > rounds.size() ||
      cursor.group_row > rounds.rows_before(cursor.group + 1) - rounds.rows_before(cursor.group)) {
    throw StateError("the saved position is damaged. Load an earlier one.");
  }
  return rounds;
}

u64 BlockOrder::skip(Cursor& cursor, u64 count) const {
  const Rounds rounds = rounds_at(cursor);
  const u64 before = rounds.rows_before(cursor.group) + cursor.group_row;
  count = std::min(count, rounds.rows_before(rounds.size()) - before);
  if (count == 0) return 0;
  if (cursor.grid.lanes == 0) cursor.grid = fresh_grid_;
  cursor.row += count;
  cursor.group = rounds.round_of(before + count - 1);
  cursor.group_row = before + count - rounds.rows_before(cursor.group);
  return count;
}

Stripe BlockOrder::next_stripe(Cursor& cursor, u64 count) const {
  // Going one row on and then back puts the cursor into that row's epoch and round.
  if (skip(cursor, 1) == 0) skip(cursor = {.epoch = cursor.epoch + 1}, 1);
  --cursor.row;
  --cursor.group_row;
  const Rounds::Turn turn = rounds_at(cursor).turn(cursor.group, cursor.group_row);
  const Stripe stripe{cursor,
                      {turn.lane, std::min(turn.lane + count, turn.width)},
                      turn.lane > 0 ? 1 : std::clamp<u64>(count / turn.width, 1, turn.passes_left)};
  cursor.row += stripe.size();
  cursor.group_row += stripe.size();
  return stripe;
}

std::vector<u32> BlockOrder::stretches_at(const Cursor& cursor) const {
  const Rounds rounds = rounds_at(cursor);
  std::vector<u32> stretches(rounds.lanes());
  std::iota(stretches.begin(), stretches.end(), u32{0});
  shuffle(std::span(stretches), lanes_key_.with(cursor.epoch).with(cursor.group));
  if (rounds.is_last(cursor.group)) {
    std::vector<u64> rows;
    for (u64 stretch = 0; stretch < rounds.lanes(); ++stretch) {
      rows.push_back(rounds.rows_of(rounds.block(stretch, cursor.group)));
    }
    std::ranges::stable_sort(stretches, std::greater(), [&](u32 stretch) { return rows[stretch]; });
  }
  return stretches;
}

Range BlockOrder::block_at(const Cursor& cursor, u64 stretch) const {
  const Rounds rounds = rounds_at(cursor);
  if (!shuffle_ || rounds.is_last(cursor.group)) return rounds.block(stretch, cursor.group);
  const Permutation order(rounds.size() - 1, blocks_key_.with(cursor.epoch).with(stretch));
  return rounds.block(stretch, order(cursor.group));
}

PassOrder BlockOrder::passes_at(const Cursor& cursor, u64 stretch) const {
  const Rounds rounds = rounds_at(cursor);
  const u64 rows = rounds.rows_of(rounds.block(stretch, cursor.group));
  return {rows, passes_key(cursor, stretch), last_rows_pass(cursor, stretch, rows)};
}

// The dense packing leaves the rows with the longest pieces first. So even without shuffling they
// are mixed, in a fixed way.
Key BlockOrder::passes_key(const Cursor& cursor, u64 stretch) const {
  if (!shuffle_) return Key().with(cursor.group);
  return passes_key_.with(cursor.epoch).with(cursor.group).with(stretch);
}

u64 BlockOrder::last_rows_pass(const Cursor& cursor, u64 stretch, u64 rows) const {
  return shuffle_ ? below(passes_key(cursor, stretch).bits(0), rows) : rows - 1;
}

u64 BlockOrder::tokens_before(const Cursor& cursor) const {
  const Rounds rounds = rounds_at(cursor);
  if (cursor.group == rounds.size()) return num_tokens_;
  u64 tokens = cursor.group * rounds.lanes() * rounds.block(0, 0).size();
  if (cursor.group_row == 0) return tokens;
  tokens += cursor.group_row * seq_len_;
  const Rounds::Turn last = rounds.turn(cursor.group, cursor.group_row - 1);
  const std::vector<u32> stretches = stretches_at(cursor);
  for (u64 lane = 0; lane < stretches.size(); ++lane) {
    const Range block = rounds.block(stretches[lane], cursor.group);
    const u64 rows = rounds.rows_of(block);
    const u64 padding = rows * seq_len_ - block.size();
    const u64 passes = last.pass + (lane <= last.lane);
    if (padding > 0 && last_rows_pass(cursor, stretches[lane], rows) < passes) tokens -= padding;
  }
  return tokens;
}

Relength relength(u64 num_tokens, const Order& order, std::string_view name, const Cursor& cursor,
                  u64 seq_len) {
  const auto require_fit = [&](u64 old_length) {
    const u64 longest = order.geometry.full_block_rows(old_length) * old_length;
    if (seq_len <= longest) return;
    throw StateError(message("seq_len is ", seq_len,
                             ", but the saved run's blocks were cut for rows of ", old_length,
                             ", and hold at most ", longest, " tokens. Use a seq_len up ",
                             "to that, or start without the state."));
  };
  require_fit(order.seq_len);
  if (cursor.grid.lanes == 0) return {cursor, 0, 0};
  const BlockOrder old_order(num_tokens, order, name, 1);
  const u64 taken = old_order.tokens_before(cursor);
  Cursor next = cursor;
  next.group += std::exchange(next.group_row, 0) > 0;
  const u64 passed = old_order.tokens_before(next);
  if (passed < num_tokens) require_fit(cursor.grid.seq_len);
  const Rounds rounds(num_tokens, cursor.grid, seq_len);
  const u64 rows_left = rounds.rows_before(rounds.size()) - rounds.rows_before(next.group);
  return {next, passed - taken, rows_left * seq_len - (num_tokens - passed)};
}

}  // namespace tokenfeed
