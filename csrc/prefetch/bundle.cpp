#include "prefetch/bundle.h"

#include "corpus/boundaries.h"

namespace tokenfeed {
namespace {

/// Where planning is slow, a bundle ends early, so that its first batches are not held back.
constexpr auto kLongestPlanning = std::chrono::milliseconds(50);

bool finds_documents(const FillSpec& spec) { return spec.cutting() == Segmentation::kDocuments; }

/// Each local file is checked once for a bundle. So with many files, an excerpt may be larger.
u64 growth_for(const std::vector<Corpus>& corpora) {
  u64 files = 0;
  for (const Corpus& corpus : corpora) files += corpus.is_distant() ? 0 : corpus.shards().size();
  return std::clamp<u64>(ceil_div(files, 256), 1, 4);
}

}  // namespace

Bundle::Bundle(Batcher& batcher, const std::vector<Corpus>& corpora, const FillSpec& spec,
               u64 most_bytes)
    : own_(corpora, {true, finds_documents(spec)}),
      others_(corpora, {spec.counts_from_ids, finds_documents(spec)}) {
  if (finds_documents(spec)) batcher.source().expect_boundaries();
  verified([&] { plan(batcher, spec, most_bytes); });
  own_.excerpt.wait();
  others_.excerpt.wait();
}

void Bundle::plan(Batcher& batcher, const FillSpec& spec, u64 most_bytes) {
  const auto until = std::chrono::steady_clock::now() + kLongestPlanning;
  const u64 growth = growth_for(own_.corpora);
  u64 plans_bytes = 0;  // With the blocks that they are the first to use.
  do {
    std::optional<BatchPlan> next;
    try {
      next = batcher.next();
    } catch (const std::exception&) {
      error_ = std::current_exception();  // The batches before it are good.
    }
    if ((is_last_ = !next)) return;
    BatchPlan& added = plans_.emplace_back(std::move(*next));
    own_.add(added.rows);
    if (spec.counts_losses()) others_.add(added.other_ranks);
    plans_bytes +=
        sizeof added + added.rows.bytes() + added.other_ranks.bytes() + added.rows.fetched_bytes();
    bytes_ = plans_bytes + (own_.excerpt.bytes() + others_.excerpt.bytes()) / growth;
  } while (bytes_ < most_bytes && std::chrono::steady_clock::now() < until);
}

// The rows of a distant source are one group, so that they can share reads. Otherwise
// each row is a group, unless it follows on from the last. The excerpt then lies in memory in the
// order of its use, which makes filling much quicker.
void Bundle::Gatherer::add(Rows& rows) {
  for (u64 i = 0; i < rows.size(); ++i) {
    const Row& row = rows.row(i);
    const std::span<const Piece> pieces = rows.pieces(i);
    const Corpus& corpus = corpora[static_cast<u64>(row.source)];
    const bool is_read =
        excerpt.reads() != Reads{false, false} || corpus.has_weights() || corpus.has_pairs();
    has_blocks |= row.excerpt != nullptr;
    if (row.excerpt != nullptr || pieces.empty() || !is_read) continue;
    std::optional<u32>& group = groups[static_cast<u64>(row.source)];
    const bool follows_on = std::exchange(last_end, pieces.back().end()) == pieces[0].start;
    if (!group || !(corpus.is_distant() || follows_on)) group = excerpt.add_group(corpus);
    rows.set_excerpt(i, excerpt.corpus(*group));
    for_each_joined(pieces,
                    [&](const Piece& each) { excerpt.add(*group, {each.start, each.end()}); });
    if (row.last_target) excerpt.add(*group, {*row.last_target, *row.last_target});
    if (const auto [begin, end] = row.cropped; begin < end) {
      excerpt.add(*group, {begin, begin + 1});
      excerpt.add(*group, {end - 1, end});
    }
  }
}

Counts Bundle::fill(u64 index, BatchBuilder& builder, std::byte* buffer) const {
  const Rows& rows = plans_[index].rows;
  for (u64 i = 0; i < rows.size(); ++i) {
    const Corpus& excerpt = corpus_of(rows.row(i), own_.corpora);
    if (!excerpt.is_remote()) continue;
    for (const Piece& piece : rows.pieces(i)) {
      if (!piece.continues) confirm_indexed_edge(excerpt, piece.end());
    }
  }
  return builder.fill(plans_[index], buffer);
}

}  // namespace tokenfeed
