#pragma once

#include <span>
#include <vector>

#include "base/rows.h"

namespace tokenfeed {

/// Pieces grouped into rows.
struct Packed {
  std::vector<Piece> pieces;
  std::vector<u64> row_starts;  ///< For each row, the index of its first piece.

  u64 num_rows() const { return row_starts.size(); }

  void add_row(std::span<const Piece> row) {
    row_starts.push_back(pieces.size());
    pieces.insert(pieces.end(), row.begin(), row.end());
  }

  std::span<const Piece> row(u64 i) const {
    const u64 end = i + 1 < num_rows() ? row_starts[i + 1] : pieces.size();
    return {pieces.data() + row_starts[i], pieces.data() + end};
  }
};

}  // namespace tokenfeed
