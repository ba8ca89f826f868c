#pragma once

#include <map>
#include <unordered_map>

#include "plan/block_order.h"
#include "plan/row_stream.h"

namespace tokenfeed {

/// The rows of one corpus in order 2. A block is planned, and read if its files may stall, only
/// when one of its rows is asked for. It is then kept until `release_before` drops its round.
class BlockStream final : public RowStream {
 public:
  BlockStream(Corpus corpus, const Order& order, std::string_view name, u64 most_lanes);

  const BlockOrder& order() const { return order_; }

  std::unique_ptr<RowStream> clone(u64) const override;
  u64 skip(Cursor& cursor, u64 count) override { return order_.skip(cursor, count); }
  Tally audit() override;

  /// For rows that are taken in order, as it releases all earlier rounds.
  void append_last(const Cursor& cursor, i32 source, Rows& out) override;

  /// Appends the row that the cursor has just moved past, of any round. If not `is_in_use`, the
  /// block's other rows will hardly be read, so it is fetched only if it must be scanned.
  void append(const Cursor& cursor, i32 source, Rows& out, bool is_in_use);

  /// Frees the blocks of the rounds before the cursor's.
  void release_before(const Cursor& cursor);

 private:
  struct Block {
    Range tokens;
    PassOrder passes;
    bool is_fetched = false;
    std::shared_ptr<const Corpus> excerpt = nullptr;  ///< Null if the files are read in place.
    Packed packed = {};                               ///< Only for the dense packing.
  };

  struct OpenRound {
    Rounds rounds;
    std::vector<u32> stretches;                  ///< For each lane.
    std::unordered_map<u64, Block> blocks = {};  ///< By lane.
  };

  void fetch(Block& block, Rows& out) const;
  Packed pack_block(const Corpus& corpus, Range block);

  Corpus corpus_;
  BlockOrder order_;
  u64 seq_len_;
  bool is_dense_;
  std::map<std::pair<u64, u64>, OpenRound> open_;  ///< By epoch and round.
  Scratch scratch_;
  std::vector<u64> edges_;  ///< Those in the block that was packed last, and at its end.
};

}  // namespace tokenfeed
