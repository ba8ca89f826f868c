#pragma once

#include <deque>
#include <vector>

#include "base/rows.h"

namespace tokenfeed {

struct EsmRow {
  std::vector<Piece> pieces;
  bool ragged = false;
};

/// The row rule of the ESM2 speedrun's padded loader. A document joins the open row only if a slot
/// would remain; one longer than a row is cut into even parts, each in a row of its own.
class EsmPacker {
 public:
  /// The original also closes the open row when it is empty, which gives a row of padding alone.
  EsmPacker(u64 row_tokens, bool closes_empty_rows)
      : row_tokens_(row_tokens), closes_empty_rows_(closes_empty_rows) {}

  /// A document is in several parts where it runs across shards.
  void add(const std::vector<Range>& document);

  u64 open_tokens() const { return open_tokens_; }

  /// Closes the open row, if it holds anything.
  void flush(bool ragged);

  std::deque<EsmRow> rows;  ///< The closed ones, for the caller to consume.

 private:
  void append(Range tokens);
  void close(bool ragged = false);

  u64 row_tokens_;
  bool closes_empty_rows_;
  std::vector<Piece> open_;
  u64 open_tokens_ = 0;
};

}  // namespace tokenfeed
