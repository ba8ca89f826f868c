#pragma once

#include <memory>

#include "plan/blocks/open_rounds.h"
#include "plan/row_stream.h"

namespace tokenfeed {

/// The rows of one corpus in order 2. A block is planned, and read if its files may stall, only
/// when one of its rows is expected or asked for. It is then kept until `release_before` drops its
/// round. What is left at the end goes to `shelf`, from which the next stream starts.
class BlockStream final : public RowStream {
 public:
  BlockStream(Corpus corpus, const BlockOrder& order, bool is_dense, std::shared_ptr<Shelf> shelf)
      : corpus_(std::move(corpus)), order_(order), is_dense_(is_dense), shelf_(std::move(shelf)) {}
  BlockStream(const Corpus& corpus, const Order& order, std::string_view name, u64 most_lanes,
              std::shared_ptr<Shelf> shelf)
      : BlockStream(corpus, {corpus.size(), order, name, most_lanes},
                    order.packing == Packing::kDense, std::move(shelf)) {}
  ~BlockStream() override;

  const BlockOrder& order() const { return order_; }

  std::unique_ptr<RowStream> clone(u64) const override;
  u64 skip(Cursor& cursor, u64 count) override { return order_.skip(cursor, count); }
  Tally audit() override;

  /// For rows that are taken in order, as it releases all earlier rounds.
  void append_last(const Cursor& cursor, i32 source, Rows& out) override;

  /// Appends the row that the cursor has just moved past, of any round. If not `is_in_use`, the
  /// block's other rows will hardly be read, so no copy of it is kept. Returns what `expect` would
  /// have.
  u64 append(const Cursor& cursor, i32 source, Rows& out, bool is_in_use);

  /// Starts to fetch what that call of `append` will need. Returns how many more bytes that is.
  u64 expect(const Cursor& cursor, bool is_in_use);

  /// Says that the rows will be cut where documents end, so that boundaries come with each block.
  void expect_boundaries() { reads_boundaries_ = true; }

  /// Says that only a batch or two will be read, which must not disturb the blocks on the shelf.
  void expect_little() { shelf_.reset(); }

  /// Of each round, at most so many blocks are held. The rows of any others are read one by one.
  void hold_at_most(u64 blocks) { most_held_ = blocks; }

  /// Frees the blocks of the rounds before the cursor's, once their rows have been handed out.
  void release_before(const Cursor& cursor);

 private:
  /// Where the row lies that a cursor has just moved past.
  struct Found {
    const std::shared_ptr<OpenRound>& round;
    Block& block;
    u64 pass;
  };

  void start_from_shelf(const Cursor& cursor);
  Found find(const Cursor& cursor);
  u64 fetch(const Cursor& cursor, const Found& found, bool is_in_use) const;
  Packed<Piece> pack_block(const Corpus& corpus, Range block);

  Corpus corpus_;
  BlockOrder order_;
  u64 seq_len_ = order_.seq_len();
  bool is_dense_;
  bool reads_boundaries_ = is_dense_;
  std::shared_ptr<Shelf> shelf_;
  u64 most_held_ = kUnlimited;
  OpenRounds open_;
  bool has_started_ = false;
  Scratch scratch_;
  std::vector<u64> edges_;  ///< Those in the block that was packed last, and at its end.
};

}  // namespace tokenfeed
