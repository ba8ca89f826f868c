#include "plan/windows/window.h"

#include <utility>

#include "base/error.h"
#include "base/interrupt.h"
#include "io/hints.h"
#include "plan/permutation.h"

namespace tokenfeed {
namespace {

// How many chunks are read in one step. Until it ends, each of their documents takes 8 bytes.
constexpr u64 kLocalChunks = 8;
constexpr u64 kDistantChunks = 256;

}  // namespace

WindowPlanner::WindowPlanner(const Corpus& corpus, const Order& order, std::string_view name)
    : corpus_(corpus),
      order_(order),
      finder_(corpus),
      deal_key_(order.key(name, "deal")),
      piece_key_(order.key(name, "pieces")),
      num_chunks_(ceil_div(corpus.size(), order.geometry.chunk_tokens)),
      num_windows_(order.count_windows(corpus.size())) {}

Window WindowPlanner::plan(u64 window) {
  Window planned;
  Packed<Id>& packed = planned.packed;
  if (corpus_.has_pairs()) {
    const auto find = [&](Range chunk) {
      check_interrupt();
      std::vector<Pair> pairs;
      corpus_.find_pairs(chunk, pairs);
      return pairs;
    };
    packed = pack_pairs(gather<Sides>(window, planned, find), planned.pieces);
  } else {
    const auto find = [&](Range chunk) { return finder_.edges_around(chunk); };
    const auto slots = [&](Id id) {
      return round_up(planned.pieces.length_of(id), order_.pad_segments_to);
    };
    packed = pack(order_.packing, gather<Id>(window, planned, find), order_.seq_len, slots);
  }
  for (const Id id : packed.items) planned.tally.tokens += planned.pieces.length_of(id);
  planned.tally.rows = packed.num_rows();
  return planned;
}

// If no token is left out, the pieces that start in a chunk hold all its tokens but those of one
// piece that started earlier. One of a window's chunks may be the corpus's last, which can be
// short.
u64 WindowPlanner::fewest_rows() const {
  const u64 chunk = order_.geometry.chunk_tokens;
  if (order_.overflow != Overflow::kSplit || corpus_.has_pairs() || num_windows_ == 0) return 0;
  return (num_chunks_ / num_windows_ - 1) * (chunk - std::min(chunk, order_.seq_len - 1)) /
         order_.seq_len;
}

std::vector<Range> WindowPlanner::chunks_of(u64 window) const {
  std::vector<Range> chunks;
  const auto add_chunk = [&](u64 chunk) {
    const u64 size = order_.geometry.chunk_tokens;
    chunks.push_back({chunk * size, std::min((chunk + 1) * size, corpus_.size())});
  };
  if (order_.shuffle) {
    for (u64 first = 0; first < num_chunks_; first += num_windows_) {
      const u64 turn = below(deal_key_.bits(first), num_windows_);
      const u64 chunk = first + (window + turn) % num_windows_;
      if (chunk < num_chunks_) add_chunk(chunk);
    }
  } else {
    const auto first_of = [&](u64 w) { return u128{num_chunks_} * w / num_windows_; };
    const auto end = static_cast<u64>(first_of(window + 1));
    for (auto chunk = static_cast<u64>(first_of(window)); chunk < end; ++chunk) add_chunk(chunk);
  }
  return chunks;
}

template <class Item, class Find>
std::vector<Item> WindowPlanner::gather(u64 window, Window& planned, Find find) {
  const std::vector<Range> chunks = chunks_of(window);
  // Shuffled chunks are scattered. Consecutive ones the kernel reads ahead by itself.
  Hints hints(order_.shuffle ? chunks.size() : 0, corpus_.is_local());
  planned.pieces = PieceTable(chunks.size());
  std::vector<Item> items;
  items.reserve(last_items_ + last_items_ / 8);
  const u64 step = corpus_.is_distant() ? kDistantChunks : kLocalChunks;
  for (u64 first = 0; first < chunks.size(); first += step) {
    hints.before(first, [&](u64 i) { finder_.expect(chunks[i]); });
    std::vector<std::invoke_result_t<Find, Range>> found(std::min(step, chunks.size() - first));
    corpus_.read_each(found.size(), [&](u64 i) { found[i] = find(chunks[first + i]); });
    for (u64 i = 0; i < found.size(); ++i) collect(chunks[first + i], found[i], items, planned);
    if (items.size() >= PieceTable::kMostPieces / 4) {
      throw ConfigError("seq_len is ", order_.seq_len,
                        ", at which too many of these documents are packed at a time. Lower it, or "
                        "use packing=\"dense\".");
    }
  }
  last_items_ = items.size();
  if (order_.shuffle) shuffle(std::span(items), piece_key_.with(window));
  return items;
}

void WindowPlanner::collect(Range chunk, const std::vector<u64>& edges, std::vector<Id>& pieces,
                            Window& window) {
  const u64 seq_len = order_.seq_len;
  const auto add_piece = [&](u64 start, Range document) {
    const u64 length = std::min(seq_len, document.end - start);
    const bool continues = start + length < document.end;
    const Piece piece{start, static_cast<u32>(length), continues, start > document.begin};
    pieces.push_back(window.pieces.add(piece, chunk.begin));
  };
  for (u64 i = 0; i + 1 < edges.size(); ++i) {
    const Range document{edges[i], edges[i + 1]};
    const bool starts_here = document.begin >= chunk.begin;
    if (document.size() <= seq_len) {
      if (starts_here) add_piece(document.begin, document);
    } else if (order_.overflow == Overflow::kSplit) {
      // Skip the document's pieces that start in earlier chunks.
      const u64 earlier = starts_here ? 0 : ceil_div(chunk.begin - document.begin, seq_len);
      for (u64 start = document.begin + earlier * seq_len;
           start < std::min(document.end, chunk.end); start += seq_len) {
        add_piece(start, document);
      }
    } else if (starts_here) {
      if (order_.overflow == Overflow::kError) {
        throw ShardError(describe_overflow(document), "raise seq_len, or set overflow to ",
                         "\"split\", \"truncate\", \"crop\" or \"drop\".");
      }
      if (!window.first_loss) window.first_loss = document;
      if (order_.overflow == Overflow::kCrop) window.cropped.push_back(document);
      if (order_.overflow != Overflow::kDrop) {
        add_piece(document.begin, document);
        window.tally.truncated_tokens += document.size() - seq_len;
      } else {
        window.tally.dropped_tokens += document.size();
      }
    }
  }
}

void WindowPlanner::collect(Range chunk, const std::vector<Pair>& found, std::vector<Sides>& pairs,
                            Window& window) {
  for (const Pair& pair : found) {
    const std::array<u64, 2> kept = kept_of(pair);
    const auto side = [&](u64 i, u64 start) {
      return Piece{start, static_cast<u32>(kept[i]), kept[i] < pair.lengths[i]};
    };
    const auto is_only_prompt = [&](const Piece& each) {
      return each.continues && each.length <= std::max(pair.prompt_length, 1u);
    };
    const std::array sides{side(0, pair.start), side(1, pair.start + pair.lengths[0])};
    if (const u64 cut = pair.size() - sides[0].length - sides[1].length; cut > 0) {
      const Range whole{pair.start, pair.start + pair.size()};
      if (order_.overflow == Overflow::kError || order_.overflow == Overflow::kSplit) {
        throw ShardError(describe_overflow(whole), "a pair can't be split. Raise seq_len, or set ",
                         "overflow to \"truncate\" or \"drop\".");
      }
      if (!window.first_loss) window.first_loss = whole;
      // A pair is also dropped if truncating it would leave nothing to predict, or if it has stored
      // log-probabilities, which hold only for the whole completions.
      if (order_.overflow == Overflow::kDrop || pair.has_logps() ||
          std::ranges::any_of(sides, is_only_prompt)) {
        window.tally.dropped_tokens += pair.size();
        continue;
      }
      window.tally.truncated_tokens += cut;
    }
    pairs.push_back(
        {window.pieces.add(sides[0], chunk.begin), window.pieces.add(sides[1], chunk.begin)});
  }
}

/// How many tokens of each side fit. Packed sides share a row, and the longer one gives way first:
/// in a row of 10, sides of 9 and 3 keep 7 and 3, and sides of 9 and 8 keep 5 each.
std::array<u64, 2> WindowPlanner::kept_of(const Pair& pair) const {
  const auto [chosen, rejected] = pair.lengths;
  const u64 row = order_.seq_len;
  if (order_.packing == Packing::kSingle)
    return {std::min<u64>(chosen, row), std::min<u64>(rejected, row)};
  const u64 multiple = order_.pad_segments_to;
  const u64 half = round_up(ceil_div(row, 2), multiple);
  const u64 first =
      std::min<u64>(chosen, std::max(half, row - std::min(row, round_up(rejected, multiple))));
  return {first, std::min<u64>(rejected, row - round_up(first, multiple))};
}

Packed<PieceTable::Id> WindowPlanner::pack_pairs(std::vector<Sides> pairs,
                                                 const PieceTable& pieces) const {
  const u64 multiple = order_.pad_segments_to;
  const auto slots = [&](const Sides& sides) {
    return round_up(pieces.length_of(sides[0]), multiple) +
           round_up(pieces.length_of(sides[1]), multiple);
  };
  const Packed<Sides> placed = pack(order_.packing, std::move(pairs), order_.seq_len, slots);
  Packed<Id> packed{{}, placed.row_starts, 2};
  for (u32& start : packed.row_starts) start *= 2;
  packed.items.reserve(2 * placed.items.size());
  for (const Sides& sides : placed.items)
    std::ranges::copy(sides, std::back_inserter(packed.items));
  return packed;
}

std::string WindowPlanner::describe_overflow(Range document) const {
  std::string size = message(document.size(), " tokens");
  if (corpus_.has_pairs()) {
    std::vector<Pair> pairs;
    corpus_.find_pairs({document.begin, document.begin + 1}, pairs);
    const auto [chosen, rejected] = pairs.at(0).lengths;
    const u64 multiple = order_.pad_segments_to;
    size = order_.packing == Packing::kSingle
               ? message("a side of ", u64{std::max(chosen, rejected)}, " tokens")
               : message("sides that together take ",
                         round_up(chosen, multiple) + round_up(rejected, multiple), " slots");
  }
  const Extent place = corpus_.locate(document.begin);
  return message(place.shard.file->path(), ": the ", corpus_.has_pairs() ? "pair" : "document",
                 " at token ", place.tokens.begin, " has ", size,
                 ", more than seq_len=", std::to_string(order_.seq_len));
}

Tally pack_sample(const Corpus& corpus, Order order, std::string_view name) {
  order.geometry = {.chunk_tokens = 1 << 14, .window_tokens = 1 << 17, .window_rows = 16};
  order.shuffle |= order.count_windows(corpus.size()) > 1;
  // A long document is an error of the batch that needs it.
  if (order.overflow == Overflow::kError ||
      (corpus.has_pairs() && order.overflow == Overflow::kSplit)) {
    order.overflow = Overflow::kTruncate;
  }
  return WindowPlanner(corpus, order, name).plan(0).tally;
}

}  // namespace tokenfeed
