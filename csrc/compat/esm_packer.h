#pragma once

#include <deque>
#include <vector>

#include "base/rows.h"

namespace tokenfeed {

struct EsmRow {
  std::vector<Piece> pieces;
  bool ragged = false;
};

/// Packs documents into rows as the ESM2 speedrun's padded loader does. A document joins the open
/// row only if at least one slot would stay free. A document longer than a row is cut into even
/// parts, each in a row of its own.
class EsmPacker {
 public:
  /// With `closes_empty_rows`, a document that doesn't fit closes the open row even if that is
  /// empty, as in the original. That gives a row of nothing but padding.
  EsmPacker(u64 row_tokens, bool closes_empty_rows)
      : row_tokens_(row_tokens), closes_empty_rows_(closes_empty_rows) {}

  /// Adds one document. It is given as several ranges if it runs across shards.
  void add(const std::vector<Range>& document);

  u64 open_tokens() const { return open_tokens_; }

  /// Closes the open row, if it holds anything.
  void flush(bool ragged);

  std::deque<EsmRow> rows;  ///< The closed rows, for the caller to consume.

 private:
  void append(Range tokens);
  void close(bool ragged = false);

  u64 row_tokens_;
  bool closes_empty_rows_;
  std::vector<Piece> open_;
  u64 open_tokens_ = 0;
};

}  // namespace tokenfeed
