#pragma once

#include <string>

#include "corpus/documents.h"
#include "plan/row_stream.h"
#include "plan/windows/packers.h"
#include "plan/windows/piece_table.h"

namespace tokenfeed {

struct Window {
  PieceTable pieces;
  Packed<PieceTable::Id> packed;
  Tally tally;
  std::optional<Range> first_loss;  ///< A document that was truncated or dropped.
  /// The documents to crop, in order. Each has a row in `packed`, as if it were truncated.
  std::vector<Range> cropped;
};

/// Divides a corpus into windows, and packs any one window by itself, the same way in every epoch.
///
/// The corpus is cut into chunks by position, and a piece belongs to the chunk in which it starts.
/// Take 6 chunks and 2 windows. Without shuffling, the windows are chunks 0 to 2 and 3 to 5. With
/// it, each window gets one of chunks 0 and 1, one of 2 and 3, and one of 4 and 5, so that it
/// samples the whole corpus. A planner is for one thread.
class WindowPlanner {
 public:
  WindowPlanner(const Corpus& corpus, const Order& order, std::string_view name);

  u64 num_windows() const { return num_windows_; }
  Window plan(u64 window);

  /// Every window has at least this many rows. It is known without reading, and may be 0.
  u64 fewest_rows() const;

  /// Text such as "path: the document at token 7 has 9 tokens, more than seq_len=4".
  std::string describe_overflow(Range document) const;

 private:
  using Id = PieceTable::Id;
  using Sides = std::array<Id, 2>;  ///< A preference pair: chosen, then rejected.

  std::vector<Range> chunks_of(u64 window) const;
  /// `find(chunk)` reads the chunk's edges or pairs, which `collect` then turns into items.
  template <class Item, class Find>
  std::vector<Item> gather(u64 window, Window& planned, Find find);
  void collect(Range chunk, const std::vector<u64>& edges, std::vector<Id>& pieces, Window& window);
  void collect(Range chunk, const std::vector<Pair>& found, std::vector<Sides>& pairs,
               Window& window);

  std::array<u64, 2> kept_of(const Pair& pair) const;
  Packed<Id> pack_pairs(std::vector<Sides> pairs, const PieceTable& pieces) const;

  Corpus corpus_;
  Order order_;
  DocumentFinder finder_;
  Key deal_key_;
  Key piece_key_;
  u64 num_chunks_;
  u64 num_windows_;
  /// How many pieces or pairs the last window had. The next has about as many, so it guides
  /// `reserve`.
  u64 last_items_ = 0;
};

std::unique_ptr<RowStream> concat_stream(const Corpus& corpus, const Order& order,
                                         std::string_view name);

/// How many tokens of its epoch lie before a cursor of a `concat_stream`.
u64 concat_tokens_before(u64 num_tokens, const Order& order, std::string_view name,
                         const Cursor& cursor);

/// For the packings that pack documents a window at a time.
std::unique_ptr<RowStream> packed_stream(const Corpus& corpus, const Order& order,
                                         std::string_view name);

/// Packs about 131,072 tokens, from evenly spread places, to estimate what a whole epoch holds.
Tally pack_sample(const Corpus& corpus, Order order, std::string_view name);

}  // namespace tokenfeed
