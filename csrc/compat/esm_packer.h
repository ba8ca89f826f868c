#pragma once

#include <algorithm>
#include <deque>
#include <utility>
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
  void add(const std::vector<Range>& document) {
    u64 length = 0;
    for (const Range& part : document) length += part.size();
    if (open_tokens_ + length >= row_tokens_ && (open_tokens_ > 0 || closes_empty_rows_)) close();
    if (length < row_tokens_) {
      for (const Range& part : document) append(part);
      return;
    }
    const u64 share = length == row_tokens_ ? length : ceil_div(length, length / row_tokens_ + 1);
    for (Range part : document) {
      while (part.size() > 0) {
        const u64 end = part.begin + std::min(part.size(), share - open_tokens_);
        append({std::exchange(part.begin, end), end});
        if (open_tokens_ == share) close();
      }
    }
    flush(false);
  }

  u64 open_tokens() const { return open_tokens_; }

  /// Closes the open row, if it holds anything.
  void flush(bool ragged) {
    if (open_tokens_ > 0) close(ragged);
  }

  std::deque<EsmRow> rows;  ///< The closed rows, for the caller to consume.

 private:
  void append(Range tokens) {
    if (open_.empty() || open_.back().end() != tokens.begin) open_.push_back({tokens.begin});
    open_.back().length += static_cast<u32>(tokens.size());
    open_tokens_ += tokens.size();
  }

  void close(bool ragged = false) {
    rows.push_back({std::exchange(open_, {}), ragged});
    open_tokens_ = 0;
  }

  u64 row_tokens_;
  bool closes_empty_rows_;
  std::vector<Piece> open_;
  u64 open_tokens_ = 0;
};

}  // namespace tokenfeed
