#include "plan/permutation.h"
#include "plan/rotation.h"
#include "plan/windows/window.h"

namespace tokenfeed {
namespace {

constexpr std::string_view kRowsKey = "rows";

/// Row i is the seq_len tokens from token i * seq_len on. Shuffling permutes all the rows at once,
/// so to a cursor the whole corpus is one window.
class ConcatStream final : public RowStream {
 public:
  ConcatStream(u64 num_tokens, const Order& order, std::string_view name)
      : num_tokens_(num_tokens),
        seq_len_(order.seq_len),
        num_rows_(ceil_div(num_tokens, seq_len_)),
        rows_(num_rows_, order.shuffle, order.key(name, kRowsKey)),
        rotation_(num_tokens, order, name) {}

  std::unique_ptr<RowStream> clone(u64) const override {
    return std::make_unique<ConcatStream>(*this);
  }

  u64 skip(Cursor& cursor, u64 count) override {
    count = std::min(count, num_rows_ - std::min(cursor.row, num_rows_));
    cursor.group_row = cursor.row += count;
    return count;
  }

  void append_last(const Cursor& cursor, i32 source, Rows& out) override {
    const u64 start = rows_(cursor.epoch, cursor.row - 1) * seq_len_;
    out.add_row({source, cursor.epoch, cursor.row - 1});
    rotation_.for_each_piece({start, std::min(start + seq_len_, num_tokens_)}, cursor.epoch,
                             seq_len_, [&](const Piece& piece) { out.add_piece(piece); });
  }

  Tally audit() override { return {.rows = num_rows_, .tokens = num_tokens_}; }

 private:
  u64 num_tokens_;
  u64 seq_len_;
  u64 num_rows_;
  EpochOrder rows_;
  Rotation rotation_;
};

}  // namespace

std::unique_ptr<RowStream> concat_stream(const Corpus& corpus, const Order& order,
                                         std::string_view name) {
  return std::make_unique<ConcatStream>(corpus.size(), order, name);
}

u64 concat_tokens_before(u64 num_tokens, const Order& order, std::string_view name,
                         const Cursor& cursor) {
  if (cursor.row == 0) return 0;
  // Only the corpus's last row can be short.
  const u64 rows = ceil_div(num_tokens, order.seq_len);
  const Key key = order.key(name, kRowsKey).with(cursor.epoch);
  const u64 turn = order.shuffle ? Permutation(rows, key).index_of(rows - 1) : rows - 1;
  return cursor.row * order.seq_len - (turn < cursor.row ? rows * order.seq_len - num_tokens : 0);
}

}  // namespace tokenfeed
