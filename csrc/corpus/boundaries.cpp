#include "corpus/boundaries.h"

#include "base/error.h"
#include "base/interrupt.h"

namespace tokenfeed {
namespace {

constexpr u64 kScanStep = 8192;
constexpr u64 kDistantStep = 1 << 22;  ///< The most tokens that one read takes from a distant file.
constexpr u64 kLongestGap = 1 << 16;

/// Where one id is both BOS and EOS, its copies in a row end and start documents by turns. After so
/// many they are padding, and each ends one, so that no search has to go further back.
constexpr u64 kLongestAlternation = 64;

struct Delimiter {
  std::string_view name;
  u64 id;
  u64 edge_after;  ///< 1 if the edge follows the delimiter, 0 if it precedes it.

  std::string text() const { return message(name, "=", std::to_string(id)); }
};

std::optional<Delimiter> delimiter_of(const Corpus& corpus) {
  const Vocabulary& vocabulary = corpus.vocabulary();
  if (look_back(corpus) > 0) return Delimiter{"bos_id=eos_id", *vocabulary.eos_id, 1};
  if (vocabulary.eos_id) return Delimiter{"eos_id", *vocabulary.eos_id, 1};
  if (vocabulary.bos_id) return Delimiter{"bos_id", *vocabulary.bos_id, 0};
  return std::nullopt;
}

void append_edges(const Corpus& corpus, const Extent& extent, Scratch& scratch,
                  std::vector<u64>& edges) {
  const Shard& shard = extent.shard;
  const u64 base = extent.base();
  if (shard.layout.boundaries != nullptr) {
    extent.find_starts(edges);
    if (extent.tokens.end == shard.layout.num_tokens) edges.push_back(base + extent.tokens.end);
    return;
  }
  const Delimiter delimiter = delimiter_of(corpus).value();
  if (extent.find_delimiters(delimiter.edge_after, edges)) return;
  u32 found[kScanStep];
  const u64 step = shard.file->is_distant() ? kDistantStep : kScanStep;
  for (u64 start = extent.tokens.begin; start < extent.tokens.end; start += step) {
    const Range span{start, std::min(start + step, extent.tokens.end)};
    extent.visit(span, scratch, [&](const std::byte* tokens) {
      for (u64 at = 0; at < span.size(); at += kScanStep) {
        const u64 hits =
            corpus.kernels().find(tokens + at * shard.layout.type.width,
                                  std::min(kScanStep, span.size() - at), delimiter.id, found);
        for (u64 i = 0; i < hits; ++i) {
          edges.push_back(base + start + at + found[i] + delimiter.edge_after);
        }
      }
    });
  }
}

/// Removes the edge after each delimiter that starts a document, where one id is both BOS and EOS.
class BosJoiner {
 public:
  /// `edges` has grown from `before` entries by those of a shard that stores them, or by one after
  /// each delimiter.
  void take(std::vector<u64>& edges, u64 before, bool are_stored) {
    u64 kept = before;
    for (u64 i = before; i < edges.size(); ++i) {
      in_a_row_ = !are_stored && edges[i] == last_ + 1 ? in_a_row_ + 1 : 0;
      last_ = edges[i];
      if (in_a_row_ % 2 == 0 || in_a_row_ >= kLongestAlternation) edges[kept++] = last_;
    }
    edges.resize(kept);
  }

 private:
  u64 last_ = 0;      ///< The latest edge, kept or not. The corpus's start is the first.
  u64 in_a_row_ = 0;  ///< How many edges came straight before it, a token apart.
};

void require_delimiter(const Corpus& corpus) {
  const Range searched{0, std::min(corpus.size(), kLongestScan)};
  Scratch scratch;
  std::vector<u64> edges;
  for (Range next; next.end < searched.end && edges.empty();) {
    check_interrupt();
    next = {next.end,
            std::min(next.end + std::clamp(next.end, kScanStep, kDistantStep), searched.end)};
    corpus.for_each_extent(next,
                           [&](const Extent& part) { append_edges(corpus, part, scratch, edges); });
  }
  if (edges.empty()) throw_missing_delimiter(corpus, searched);
}

/// Calls `fn(start, inner, shift)` for each extract of a selection that has some of `range`.
/// `inner` is where in the base it may have further edges in `range`. Adding `shift` leads back
/// from there.
template <class Fn>
void for_each_extract(const Selection& selection, Range range, Fn&& fn) {
  for (u64 i = selection.index_at(range.begin); i < selection.size(); ++i) {
    const Range own = selection.positions(i);
    if (own.begin >= range.end) return;
    const Extract extract = selection[i];
    const u64 shift = own.begin - extract.tokens.begin;
    const u64 begin = std::max(own.begin + 1, range.begin);
    const u64 end = extract.is_one_document ? begin : std::min(own.end, range.end);
    fn(own.begin, Range{begin - shift, end - shift}, shift);
  }
}

/// An edge is at the start of each extract, and within it wherever the base has one.
void find_selected_edges(const Corpus& corpus, Range range, Scratch& scratch,
                         std::vector<u64>& edges) {
  std::vector<std::pair<Range, u64>> parts;
  for_each_extract(*corpus.selection(), range, [&](u64 start, Range inner, u64 shift) {
    if (start >= range.begin) edges.push_back(start);
    if (inner.size() > 0) parts.emplace_back(inner, shift);
  });
  const i64 num_starts = std::ssize(edges);
  // One search serves extracts that lie close together, unless it would scan what lies between them
  // or leave the copies.
  const bool is_dear = corpus.all_boundaries_stored() || corpus.is_distant();
  const u64 longest_gap = is_dear && !corpus.has_copies() ? kLongestGap : 0;
  const Corpus base = corpus.base();
  std::vector<u64> found;
  for (auto part = parts.begin(), last = part; part != parts.end(); last = part) {
    while (last + 1 != parts.end() && last[1].first.begin - last->first.end <= longest_gap) ++last;
    find_edges(base, {part->first.begin, last->first.end}, scratch, found);
    for (auto edge = found.begin(); part <= last; ++part) {
      for (; edge != found.end() && *edge < part->first.end; ++edge) {
        if (*edge >= part->first.begin) edges.push_back(*edge + part->second);
      }
    }
  }
  std::ranges::inplace_merge(edges, edges.begin() + num_starts);
  if (range.contains(corpus.size())) edges.push_back(corpus.size());
}

}  // namespace

std::string boundary_rule(const Corpus& corpus) {
  if (corpus.all_boundaries_stored()) return "stored";
  const std::optional<Delimiter> delimiter = delimiter_of(corpus);
  if (!delimiter) return "none";
  return message(corpus.any_boundaries_stored() ? "stored or " : "", delimiter->text());
}

bool has_documents(const Corpus& corpus) {
  return corpus.all_boundaries_stored() || delimiter_of(corpus).has_value();
}

u64 look_back(const Corpus& corpus) {
  const Vocabulary& ids = corpus.vocabulary();
  const bool is_both = ids.eos_id && ids.eos_id == ids.bos_id && !corpus.all_boundaries_stored();
  return is_both ? kLongestAlternation : 0;
}

void require_documents(const Corpus& corpus, std::string_view purpose) {
  if (corpus.all_boundaries_stored()) return;
  if (!has_documents(corpus)) {
    const auto bare = std::ranges::find_if(corpus.shards(), [](const Shard& shard) {
      return shard.layout.num_tokens > 0 && shard.kind().layout.boundaries == nullptr;
    });
    throw ConfigError(purpose, " needs documents, but ", bare->file->path(), " stores no ",
                      "boundaries. Pass the eos_id that ends each document, or the bos_id ",
                      "that starts it.");
  }
  require_delimiter(corpus.whole());
}

void throw_missing_delimiter(const Corpus& corpus, Range searched) {
  const Extent place = corpus.locate(searched.begin);
  throw ShardError(place.shard.file->path(), delimiter_of(corpus).value().text(),
                   " does not occur in the ", searched.size(), " tokens from token ",
                   place.tokens.begin, " on. Check that it is the id of the tokenizer that made ",
                   "the shards. If they have no delimiter, leave it out and use ",
                   "packing=\"concat\", which needs no documents.");
}

void confirm_indexed_edge(const Corpus& corpus, u64 edge) {
  if (!corpus.is_remote() || edge == 0 || edge >= corpus.size()) return;
  if (corpus.selection() != nullptr) {
    return confirm_indexed_edge(corpus.base(), corpus.in_base(edge - 1).begin + 1);
  }
  if (corpus.all_boundaries_stored() || !has_documents(corpus)) return;
  const auto [name, id, edge_after] = *delimiter_of(corpus);
  const Extent place = corpus.locate(edge - edge_after);
  if (place.shard.delimiters == nullptr || corpus.has_id_at(edge - edge_after, id)) return;
  // A shard that stores its boundaries has an edge at each of its ends.
  const u64 in_shard = place.tokens.begin + edge_after;
  if (corpus.any_boundaries_stored() && in_shard % place.shard.layout.num_tokens == 0) return;
  throw ShardError(place.shard.file->path(), "its index ", place.shard.delimiters->path(),
                   " says that a document ends after token ", std::max<u64>(in_shard, 1) - 1,
                   ", but none does. The shard has changed since. Run `tokenfeed index` again.");
}

void will_find_edges(const Corpus& corpus, Range range) {
  if (corpus.is_distant() || corpus.all_boundaries_stored()) return;
  if (const Selection* const selection = corpus.selection()) {
    const Corpus base = corpus.base();
    const auto expect = [&](u64, Range inner, u64) { will_find_edges(base, inner); };
    return for_each_extract(*selection, range, expect);
  }
  corpus.for_each_extent({range.begin, std::min(range.end, corpus.size())}, [](const Extent& part) {
    const Shard& shard = part.shard;
    if (!shard.layout.boundaries && !shard.delimiters) {
      shard.file->will_need(shard.bytes_of(part.tokens));
    }
  });
}

void find_edges(const Corpus& corpus, Range range, Scratch& scratch, std::vector<u64>& edges) {
  edges.clear();
  if (corpus.selection() != nullptr) return find_selected_edges(corpus, range, scratch, edges);
  if (range.begin == 0) edges.push_back(0);
  // The search starts one token early, as an EOS just before `range` makes an edge at its start.
  const u64 back = look_back(corpus);
  const Range causes{range.begin - std::min(range.begin, 1 + back),
                     std::min(range.end, corpus.size())};
  BosJoiner joiner;
  corpus.for_each_extent(causes, [&](const Extent& part) {
    const u64 before = edges.size();
    append_edges(corpus, part, scratch, edges);
    if (back > 0) joiner.take(edges, before, part.shard.layout.boundaries != nullptr);
  });
  edges.push_back(corpus.size());
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  std::erase_if(edges, [&](u64 edge) { return !range.contains(edge); });
}

}  // namespace tokenfeed
