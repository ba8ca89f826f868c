#pragma once

#include <map>
#include <memory>

#include "corpus/excerpt.h"
#include "plan/blocks/block_order.h"
#include "plan/packed.h"
#include "plan/row_stream.h"

namespace tokenfeed {

/// The rows of one corpus in order 2. A block is planned, and read if its files may stall, only
/// when one of its rows is expected or asked for. It is then kept until `release_before` drops its
/// round.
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
  /// block's other rows will hardly be read, so no copy of it is kept.
  void append(const Cursor& cursor, i32 source, Rows& out, bool is_in_use);

  /// Starts to fetch what that call of `append` will need. Returns how many more bytes that is.
  u64 expect(const Cursor& cursor, bool is_in_use);

  /// Says that the rows will be cut where documents end, so that boundaries come with each block.
  void expect_boundaries() { reads_boundaries_ = true; }

  /// Frees the blocks of the rounds before the cursor's.
  void release_before(const Cursor& cursor);

 private:
  struct Block {
    Range tokens;
    PassOrder passes;
    bool is_in_use = false;
    std::optional<Excerpt> coming = {};
    std::shared_ptr<const Corpus> excerpt = nullptr;  ///< Null if the files are read in place.
    Packed packed = {};  ///< For the dense packing: the row of each pass.
  };

  struct OpenRound {
    Rounds rounds;
    std::vector<u32> stretches;                  ///< For each lane.
    std::vector<std::unique_ptr<Block>> blocks;  ///< For each lane; null until it is needed.
  };

  OpenRound& round_at(const Cursor& cursor);
  /// The block of the row that the cursor has just moved past, and that row's pass.
  std::pair<Block&, u64> find(const Cursor& cursor);
  u64 fetch(const Cursor& cursor, Block& block, bool is_in_use) const;
  Packed pack_block(const Corpus& corpus, Range block);

  Corpus corpus_;
  BlockOrder order_;
  u64 seq_len_ = order_.seq_len();
  bool is_dense_;
  bool reads_boundaries_ = is_dense_;
  std::map<std::pair<u64, u64>, OpenRound> open_;  ///< By epoch and round.
  Scratch scratch_;
  std::vector<u64> edges_;  ///< Those in the block that was packed last, and at its end.
};

}  // namespace tokenfeed
