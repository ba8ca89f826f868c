#pragma once

#include <map>
#include <memory>

#include "plan/block_order.h"
#include "plan/row_stream.h"

namespace tokenfeed {

/// The rows of one corpus in order 2. A block is planned, and read if its files may stall, only
/// when one of its rows is asked for. It is then kept until `release_before` drops its round.
class BlockStream final : public RowStream {
 public:
  BlockStream(Corpus corpus, const BlockOrder& order, bool is_dense)
      : corpus_(std::move(corpus)), order_(order), is_dense_(is_dense) {}
  BlockStream(const Corpus& corpus, const Order& order, std::string_view name, u64 most_lanes)
      : BlockStream(corpus, {corpus.size(), order, name, most_lanes},
                    order.packing == Packing::kDense) {}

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
    Packed packed;                          ///< For the dense packing: the row of each pass.
    std::shared_ptr<const Corpus> excerpt;  ///< Null if the files are read in place.
    bool is_fetched;
    Range tokens;
    PassOrder passes;
  };

  struct OpenRound {
    Rounds rounds;
    std::vector<u32> stretches;                  ///< For each lane.
    std::vector<std::unique_ptr<Block>> blocks;  ///< For each lane; null until it is needed.
  };

  OpenRound& round_at(const Cursor& cursor);
  void fetch(Block& block, Rows& out) const;
  Packed pack_block(const Corpus& corpus, Range block);

  Corpus corpus_;
  BlockOrder order_;
  u64 seq_len_ = order_.seq_len();
  bool is_dense_;
  std::map<std::pair<u64, u64>, OpenRound> open_;  ///< By epoch and round.
  Scratch scratch_;
  std::vector<u64> edges_;  ///< Those in the block that was packed last, and at its end.
};

}  // namespace tokenfeed
