#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

class Corpus;

/// Consecutive tokens of a corpus.
struct Piece {
  u64 start = 0;
  u32 length = 0;
  /// Whether the target of the piece's last token is the next token of the corpus, as it is where a
  /// document is cut in two.
  bool continues = false;
  /// Whether the piece doesn't follow from the one before it in its row: a packer took it from the
  /// middle or the end of a document, or a `Rotation` has come back to the corpus's start.
  bool is_tail = false;

  u64 end() const { return start + length; }
};

/// What is known about a planned row besides its pieces, which `Rows` keeps.
struct Row {
  static constexpr i32 kFiller = -1;

  i32 source = kFiller;  ///< Which of `RowSource::corpora()` holds the pieces.
  u64 epoch = 0;  ///< `epoch` and `number` identify the row, and so seed its masking by `MaskedLM`.
  u64 number = 0;
  /// Whether the row is handed out only as long as its tokens, and not padded to seq_len. Only a
  /// batch of one row can do that.
  bool ragged = false;
  /// The target of the row's last token, if that is not the next token of the corpus.
  std::optional<u64> last_target = {};
  /// Unless this is empty, the row's one piece is a crop of this document; see `Crop`.
  Range cropped = {};
  /// If set, the pieces are read from this excerpt of the source; see `Excerpt::corpus`.
  const Corpus* excerpt = nullptr;
};

/// Planned rows: which pieces go in each, in order. The rest of a row is padding.
class Rows {
 public:
  /// Adds a row that is read from `excerpt`, unless that is null, and keeps the excerpt alive.
  void add_row(Row row, const std::shared_ptr<const Corpus>& excerpt = nullptr) {
    row.excerpt = excerpt.get();
    entries_.push_back({row, pieces_.size(), excerpt});
  }

  /// The caller keeps this one alive.
  void set_excerpt(u64 i, const Corpus& excerpt) { entries_[i].row.excerpt = &excerpt; }

  void add_row_of(const Rows& other, u64 i) {
    add_row(other.row(i), other.entries_[i].excerpt);
    add_pieces(other.pieces(i));
  }

  void reserve(u64 rows) {
    entries_.reserve(entries_.size() + rows);
    pieces_.reserve(pieces_.size() + rows);
  }

  void clear() {
    entries_.clear();
    pieces_.clear();
    fetched_bytes_ = 0;
  }

  /// Notes that so many bytes were copied into a new excerpt for these rows.
  void count_fetched(u64 bytes) { fetched_bytes_ += bytes; }
  u64 fetched_bytes() const { return fetched_bytes_; }

  /// Appends to the row added last.
  void add_piece(const Piece& piece) { pieces_.push_back(piece); }
  void add_pieces(std::span<const Piece> pieces) {
    pieces_.insert(pieces_.end(), pieces.begin(), pieces.end());
  }

  /// Makes the last token of the row added last a target only: a row of `5 6 7` becomes `5 6`, with
  /// 7 as the target of 6.
  void end_with_target() {
    Piece& last = pieces_.back();
    last.continues = true;
    if (--last.length > 0) return;
    entries_.back().row.last_target = last.start;
    pieces_.pop_back();
  }

  u64 size() const { return entries_.size(); }
  /// The memory that the plan itself takes.
  u64 bytes() const { return size() * sizeof(Entry) + pieces_.size() * sizeof(Piece); }
  const Row& row(u64 i) const { return entries_[i].row; }

  std::span<const Piece> pieces(u64 i) const {
    const u64 end = i + 1 < size() ? entries_[i + 1].first_piece : pieces_.size();
    return {pieces_.data() + entries_[i].first_piece, pieces_.data() + end};
  }

 private:
  struct Entry {
    Row row;
    u64 first_piece;
    std::shared_ptr<const Corpus> excerpt;
  };

  std::vector<Entry> entries_;
  std::vector<Piece> pieces_;
  u64 fetched_bytes_ = 0;
};

/// Calls `fn(piece)` for each piece, after joining neighbours that also follow one another in the
/// corpus: tokens 0-2 and then 3-6 make one call, with tokens 0-6.
template <class Fn>
void for_each_joined(std::span<const Piece> pieces, Fn&& fn) {
  for (u64 first = 0, last = 0; first < pieces.size(); first = ++last) {
    Piece joined = pieces[first];
    while (last + 1 < pieces.size() && pieces[last + 1].start == joined.end()) {
      joined.length += pieces[++last].length;
    }
    joined.continues = pieces[last].continues;
    fn(joined);
  }
}

}  // namespace tokenfeed
