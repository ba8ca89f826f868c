#include "corpus/excerpt.h"

#include <deque>

#include "corpus/boundaries.h"

namespace tokenfeed {
namespace {

/// From a distant file, so many needless tokens cost less than another read.
constexpr u64 kLongestPlainGap = 2048;
/// A selection would take a read for every few documents. So it reads across longer gaps, while
/// that takes at most `kMostWaste` times the tokens that are wanted.
constexpr u64 kLongestSelectedGap = 1 << 16;
constexpr u64 kMostWaste = 4;
/// A longer part of a distant file is cut, so that several threads can read it. A block is shorter.
constexpr u64 kLongestCopy = 1 << 20;
/// Each read of a distant file is a job of its own. Other reads are shared among a few jobs.
constexpr u64 kLocalJobs = 4;
constexpr u64 kFewestJobTokens = 1 << 18;

bool reads_across_gaps(const Corpus& corpus) { return corpus.may_stall() && corpus.selection(); }
u64 longest_gap(const Corpus& corpus) { return corpus.is_distant() ? kLongestPlainGap : 0; }

}  // namespace

/// A job may be stuck in a read when the excerpt is destroyed, so it shares all that it uses.
struct Excerpt::Shared {
  void read(std::span<Copy* const> some) try {
    if (!gather(some, reads, is_local)) has_failed = true;
  } catch (...) {
    has_failed = true;
    throw;
  }

  Reads reads;
  std::deque<Corpus> groups = {};
  bool is_local = true, may_stall = false;  ///< Of all the groups together.
  std::vector<Copy> copies = {};            ///< Group by group, as they lie in `memory`.
  std::vector<Copy*> order = {};            ///< In which they are read.
  std::shared_ptr<Memory> memory = nullptr;
  std::atomic<bool> has_failed = false;
};

Excerpt::Excerpt(Reads reads) : shared_(new Shared{reads}) {}

const Corpus& Excerpt::corpus(u32 group) const { return shared_->groups[group]; }
Reads Excerpt::reads() const { return shared_->reads; }
bool Excerpt::has_failed() const { return shared_->has_failed; }
u64 Excerpt::num_reads() const { return shared_->copies.size(); }

u32 Excerpt::add_group(const Corpus& corpus) {
  shared_->groups.push_back(corpus);
  shared_->is_local &= corpus.is_local();
  shared_->may_stall |= corpus.may_stall();
  bytes_ += sizeof corpus;
  return static_cast<u32>(shared_->groups.size() - 1);
}

void Excerpt::add(u32 group, Range tokens) {
  const Corpus& whole = corpus(group);
  const u64 back = reads().boundaries ? look_back(whole) : 0;
  const u64 token_bytes = (whole.type().width + (whole.has_weights() ? sizeof(float) : 0)) *
                          (reads_across_gaps(whole) ? kMostWaste : 1);
  whole.for_each_in_base({tokens.begin, std::min(tokens.end + 1, whole.size())}, [&](Range part) {
    // `confirm_indexed_edge` reads the token after an extract.
    part = {part.begin - std::min(part.begin, back),
            std::min(part.end + (whole.selection() != nullptr), whole.range().size())};
    bytes_ += part.size() * token_bytes;
    if (!parts_.empty() && parts_.back().group == group &&
        parts_.back().tokens.contains(part.begin)) {
      parts_.back().tokens.end = std::max(parts_.back().tokens.end, part.end);
    } else {
      parts_.push_back({group, part});
      bytes_ += sizeof(Part) + sizeof(Copy) + longest_gap(whole) * whole.type().width;
    }
  });
}

u64 Excerpt::tokens_held(const Corpus& corpus, u64 tokens) {
  const Selection* const selection = corpus.selection();
  if (selection == nullptr) return tokens;
  const u128 gaps = u128{tokens} * selection->size() / corpus.size() * kLongestPlainGap;
  const u128 spread = u128{tokens} * corpus.range().size() / corpus.size();
  return static_cast<u64>(std::max<u128>(tokens, std::min(spread, kMostWaste * tokens + gaps)));
}

void Excerpt::list_copies_of(const Corpus& corpus, std::span<Part> parts) {
  std::ranges::sort(parts, {}, [](const Part& part) { return part.tokens.begin; });
  std::vector<Copy>& copies = shared_->copies;
  for (auto next = parts.begin(); next != parts.end();) {
    Range merged = next->tokens;
    for (u64 used = merged.size(); ++next != parts.end();) {
      const Range more{merged.begin, std::max(merged.end, next->tokens.end)};
      used += more.end - std::max(merged.end, next->tokens.begin);
      const bool is_worth_it = reads_across_gaps(corpus) && more.size() <= kMostWaste * used;
      const u64 gap = is_worth_it ? kLongestSelectedGap : longest_gap(corpus);
      if (next->tokens.begin > merged.end + gap) break;
      merged = more;
    }
    for (u64 at = merged.begin; at < merged.end;) {
      const Extent found = corpus.locate_in_base({at, merged.end});
      const u64 cuts = found.shard.is_distant ? ceil_div(found.tokens.size(), kLongestCopy) : 1;
      const u64 size = found.tokens.size() / cuts;
      at += size;
      copies.push_back({&found.shard,
                        {found.tokens.begin, found.tokens.begin + size},
                        corpus.range().begin + at});
    }
  }
}

void Excerpt::list_copies() {
  std::vector<Part> parts = std::move(parts_);
  if (!std::ranges::is_sorted(parts, {}, &Part::group)) std::ranges::sort(parts, {}, &Part::group);
  std::vector<Copy>& copies = shared_->copies;
  copies.reserve(parts.size() + parts.size() / 8);
  std::vector<u64> ends;
  for (auto first = parts.begin(), end = first; const Corpus& corpus : shared_->groups) {
    while (end != parts.end() && end->group == ends.size()) ++end;
    list_copies_of(corpus, {std::exchange(first, end), end});
    ends.push_back(copies.size());
  }
  for (u64 first = 0, group = 0; Corpus& corpus : shared_->groups) {
    corpus.read_from({copies.data() + first, copies.data() + ends[group]});
    first = ends[group++];
  }

  u64 size = 0;
  for (const Copy& copy : copies) size += copy.ids_bytes(reads()) + copy.weights_bytes();
  shared_->memory = recycled_memory(size);
  bytes_ = size + copies.size() * sizeof(Copy) + ends.size() * sizeof(Corpus);
  std::byte* next = shared_->memory->data();
  const auto take = [&](u64 bytes) { return bytes > 0 ? (next += bytes) - bytes : nullptr; };
  for (Copy& copy : copies) {
    copy.ids = take(copy.ids_bytes(reads()));
    copy.weights = take(copy.weights_bytes());
    shared_->order.push_back(&copy);
  }
}

void Excerpt::start() {
  if (parts_.empty()) return;
  list_copies();
  // A file's reads are put together, so that it is opened and checked only once.
  std::vector<Copy*>& order = shared_->order;
  std::ranges::stable_sort(order, {}, &Copy::shard);
  u64 total = 0;
  for (const Copy* copy : order) total += copy->tokens.size();
  const u64 share = std::max(ceil_div(total, kLocalJobs), kFewestJobTokens);
  const auto is_distant = [](const Copy* copy) { return copy->shard->is_distant; };
  for (auto first = order.begin(), end = first; first != order.end(); first = end) {
    u64 tokens = (*end++)->tokens.size();
    while (!is_distant(*first) && end != order.end() && !is_distant(*end) && tokens < share) {
      tokens += (*end++)->tokens.size();
    }
    jobs_.emplace_back([shared = shared_, own = std::span(first, end)] { shared->read(own); });
  }
}

void Excerpt::wait() {
  if (!parts_.empty() && !shared_->may_stall) {
    list_copies();
    return shared_->read(shared_->order);
  }
  start();
  for (u64 i = jobs_.size(); i > 1; --i) jobs_[i - 1].hurry();
  for (Job& job : jobs_) job.wait();
  jobs_.clear();
}

}  // namespace tokenfeed
