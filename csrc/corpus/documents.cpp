#include "corpus/documents.h"

#include <numeric>

#include "base/error.h"
#include "base/interrupt.h"

namespace tokenfeed {
namespace {

// `edges_around` looks this many tokens beyond both ends of its range. Most documents end within
// that, which saves a second search.
constexpr u64 kMargin = 1024;
constexpr u64 kLargestStep = 1 << 20;
constexpr u64 kLongDocument = 1 << 17;
constexpr u64 kMostLongDocuments = 4096;
constexpr u64 kSpanTokens = 1 << 16;

Range with_margins(Range tokens) {
  return {tokens.begin - std::min(tokens.begin, kMargin), tokens.end + kMargin};
}

/// How many documents start in `tokens`, given the edges around them.
u64 count_starts(const std::vector<u64>& edges, Range tokens) {
  return static_cast<u64>(std::ranges::lower_bound(edges, tokens.end) -
                          std::ranges::lower_bound(edges, tokens.begin));
}

}  // namespace

std::vector<u64> DocumentFinder::edges_around(Range tokens) {
  check_interrupt();
  std::vector<u64> edges;
  Scratch scratch;
  find_edges(corpus_, with_margins(tokens), scratch, edges);
  if (edges.empty() || edges.front() > tokens.begin) {
    edges.insert(edges.begin(), search(tokens.begin).begin);
  }
  if (edges.back() < tokens.end) edges.push_back(search(tokens.end - 1).end);
  edges.erase(std::ranges::lower_bound(edges, tokens.end) + 1, edges.end());
  edges.erase(edges.begin(), std::ranges::upper_bound(edges, tokens.begin) - 1);
  return edges;
}

void DocumentFinder::expect(Range tokens) const {
  check_interrupt();
  will_find_edges(corpus_, with_margins(tokens));
}

Range DocumentFinder::search(u64 position) {
  std::unique_lock lock(mutex_);
  const auto known = long_documents_.upper_bound(position);
  if (known != long_documents_.end() && known->second <= position) {
    return {known->second, known->first};
  }
  lock.unlock();
  const Range document{search_edge(position, false), search_edge(position, true)};
  if (document.size() > kLongestScan && !corpus_.locate(position).shard.layout.boundaries) {
    throw_missing_delimiter(corpus_, {document.begin, document.begin + kLongestScan});
  }
  if (document.size() >= kLongDocument) {
    lock.lock();
    if (long_documents_.size() == kMostLongDocuments) long_documents_.clear();
    long_documents_[document.end] = document.begin;
  }
  return document;
}

/// If `forward`, the first edge after `position`; otherwise the last edge at or before it. A scan
/// for the delimiter gives up after `kLongestScan` tokens, and returns the position that it
/// reached.
u64 DocumentFinder::search_edge(u64 position, bool forward) {
  const bool scanning = !corpus_.locate(position).shard.layout.boundaries;
  std::vector<u64> edges;
  Scratch scratch;
  u64 reached = position + 1;
  for (u64 step = 2 * kMargin, searched = 0; !scanning || searched <= kLongestScan;
       searched += step, step = std::min(2 * step, kLargestStep)) {
    check_interrupt();
    const Range range = forward ? Range{reached, reached + step}
                                : Range{reached - std::min(reached, step), reached};
    find_edges(corpus_, range, scratch, edges);
    if (!edges.empty()) return forward ? edges.front() : edges.back();
    reached = forward ? range.end : range.begin;
  }
  return reached;
}

DocumentTable::DocumentTable(Corpus corpus) : corpus_(std::move(corpus)) {
  constexpr u64 kSpansInRead = 8;
  const u64 spans = ceil_div(corpus_.size(), kSpanTokens);
  started_before_.resize(spans + 1);
  DocumentFinder finder(corpus_);
  corpus_.read_each(ceil_div(spans, kSpansInRead), [&](u64 read) {
    const u64 first = read * kSpansInRead;
    const u64 end = std::min(first + kSpansInRead, spans);
    const std::vector<u64> edges = finder.edges_around({span(first).begin, span(end - 1).end});
    for (u64 i = first; i < end; ++i) started_before_[i + 1] = count_starts(edges, span(i));
  });
  std::partial_sum(started_before_.begin(), started_before_.end(), started_before_.begin());
}

Range DocumentTable::span(u64 index) const {
  return {index * kSpanTokens, std::min((index + 1) * kSpanTokens, corpus_.size())};
}

std::vector<Range> DocumentTable::documents(const std::vector<u64>& numbers) const {
  DocumentFinder finder(corpus_);
  std::vector<Range> found;
  std::vector<u64> edges;
  Range searched;
  for (const u64 number : numbers) {
    const auto after = std::ranges::upper_bound(started_before_, number);
    const Range tokens = span(static_cast<u64>(after - started_before_.begin()) - 1);
    if (tokens.end != searched.end) edges = finder.edges_around(searched = tokens);
    const u64 at = number - after[-1] + (edges.front() < tokens.begin);
    if (at + 1 >= edges.size()) {
      throw ShardError(corpus_.locate(tokens.begin).shard.file->path(), "the file has changed ",
                       "since its documents were counted. Open the corpus again.");
    }
    found.push_back({edges[at], edges[at + 1]});
  }
  return found;
}

u64 DocumentTable::number_at(u64 position) const {
  const u64 index = position / kSpanTokens;
  const Range tokens{span(index).begin, position + 1};
  DocumentFinder finder(corpus_);
  return started_before_.at(index) + count_starts(finder.edges_around(tokens), tokens) - 1;
}

}  // namespace tokenfeed
