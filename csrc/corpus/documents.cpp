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
constexpr u64 kSpansInRead = 8;

Range with_margins(Range tokens) {
  return {tokens.begin - std::min(tokens.begin, kMargin), tokens.end + kMargin};
}

Range spans_of_read(u64 read, u64 num_spans) {
  return {read * kSpansInRead, std::min((read + 1) * kSpansInRead, num_spans)};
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
  std::vector<u64> counts(ceil_div(corpus_.size(), kSpanTokens));
  DocumentFinder finder(corpus_);
  corpus_.read_each(ceil_div(counts.size(), kSpansInRead), [&](u64 read) {
    const Range spans = spans_of_read(read, counts.size());
    const std::vector<u64> edges = finder.edges_around(tokens_of(spans));
    for (u64 i = spans.begin; i < spans.end; ++i) {
      counts[i] = count_starts(edges, tokens_of({i, i + 1}));
    }
  });
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  started_ = Ends(std::move(counts));
}

Range DocumentTable::tokens_of(Range spans) const {
  return {spans.begin * kSpanTokens, std::min(spans.end * kSpanTokens, corpus_.size())};
}

std::vector<u64> DocumentTable::edges_in(Range spans, DocumentFinder& finder) const {
  const Range tokens = tokens_of(spans);
  std::vector<u64> edges = finder.edges_around(tokens);
  if (edges.front() < tokens.begin) edges.erase(edges.begin());
  if (edges.size() != started_.before(spans.end) - started_.before(spans.begin) + 1) {
    throw ShardError(corpus_.locate(tokens.begin).shard.file->path(), "the file has changed ",
                     "since its documents were counted. Open the corpus again.");
  }
  return edges;
}

std::vector<u64> DocumentTable::starts(std::vector<u64> numbers) const {
  if (numbers.empty()) return numbers;
  const auto [lowest, highest] = std::ranges::minmax(numbers);
  if (highest > size()) throw std::logic_error("a document lies beyond the corpus");
  // So many numbers take a whole pass anyway, and listing all is then quicker than sorting them.
  if (numbers.size() >= std::max(size() / 4, started_.size())) {
    const std::vector<u64> all = ends();
    for (u64& number : numbers) number = number == 0 ? 0 : all[number - 1];
    return numbers;
  }
  // A counting sort puts the numbers' indices into `order`, grouped by the read that finds them.
  const u64 first_read = span_of(lowest) / kSpansInRead;
  const auto read_of = [&](u64 number) { return span_of(number) / kSpansInRead - first_read; };
  std::vector<u64> group_ends(read_of(highest) + 1), order(numbers.size());
  for (const u64 number : numbers) ++group_ends[read_of(number)];
  std::exclusive_scan(group_ends.begin(), group_ends.end(), group_ends.begin(), u64{0});
  for (u64 i = 0; i < numbers.size(); ++i) order[group_ends[read_of(numbers[i])]++] = i;
  group_ends.erase(std::unique(group_ends.begin(), group_ends.end()), group_ends.end());

  DocumentFinder finder(corpus_);
  corpus_.read_each(group_ends.size(), [&](u64 group) {
    const std::span<const u64> indices(order.data() + (group > 0 ? group_ends[group - 1] : 0),
                                       order.data() + group_ends[group]);
    const auto [low, high] = std::ranges::minmax(indices, {}, [&](u64 i) { return numbers[i]; });
    const Range spans{span_of(numbers[low]), span_of(numbers[high]) + 1};
    const std::vector<u64> edges = edges_in(spans, finder);
    const u64 before = started_.before(spans.begin);
    for (const u64 i : indices) numbers[i] = edges[numbers[i] - before];
  });
  return numbers;
}

std::vector<u64> DocumentTable::ends() const {
  std::vector<u64> found = table_for(size());
  found.resize(size());
  DocumentFinder finder(corpus_);
  corpus_.read_each(ceil_div(started_.size(), kSpansInRead), [&](u64 read) {
    const Range spans = spans_of_read(read, started_.size());
    const std::vector<u64> edges = edges_in(spans, finder);
    std::copy(edges.begin() + 1, edges.end(), found.data() + started_.before(spans.begin));
  });
  return found;
}

u64 DocumentTable::number_at(u64 position) const {
  const u64 span = position / kSpanTokens;
  const Range tokens{span * kSpanTokens, position + 1};
  DocumentFinder finder(corpus_);
  return started_.before(span) + count_starts(finder.edges_around(tokens), tokens) - 1;
}

}  // namespace tokenfeed
