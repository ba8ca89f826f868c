#include "compat/esm_padded.h"

#include <numeric>

#include "base/error.h"
#include "base/interrupt.h"
#include "compat/python_random.h"

namespace tokenfeed {
namespace {

constexpr u64 kScanStep = 16384;

}  // namespace

EsmPaddedRows::EsmPaddedRows(Corpus corpus, const EsmShape& shape, u64 max_epochs)
    : corpus_(std::move(corpus)),
      shape_(shape),
      max_epochs_(max_epochs),
      first_order_(corpus_.shards().size()),
      packer_(shape.row_tokens, shape.exact) {
  u64 end = 0;
  for (const Shard& shard : corpus_.shards()) {
    shards_.push_back({end, end + shard.layout.num_tokens});
    end = shards_.back().end;
  }
  std::iota(first_order_.begin(), first_order_.end(), u64{0});
  order_ = first_order_;
}

u64 EsmPaddedRows::available(u64 wanted) {
  const std::lock_guard lock(mutex_);
  while (packer_.rows.size() < wanted && (shape_.exact ? plan_whole_shard() : plan_more())) {
    // Stop only here, never in the middle of planning: after_reset() carries on from this state.
    check_interrupt();
  }
  return std::min<u64>(wanted, packer_.rows.size());
}

void EsmPaddedRows::skip(u64 count) {
  const std::lock_guard lock(mutex_);
  packer_.rows.erase(packer_.rows.begin(), packer_.rows.begin() + static_cast<i64>(count));
  rows_passed_ += count;
}

void EsmPaddedRows::take(u64 count, Rows& out) {
  const std::lock_guard lock(mutex_);
  for (; count > 0; --count, skip(1)) {
    out.add_row({.source = 0, .ragged = packer_.rows.front().ragged});
    out.add_pieces(packer_.rows.front().pieces);
  }
}

std::shared_ptr<EsmPaddedRows> EsmPaddedRows::after_reset(u64 batches) {
  auto next = std::make_shared<EsmPaddedRows>(corpus_, shape_, max_epochs_);
  if (!shape_.exact) return next;
  const std::lock_guard lock(mutex_);
  // The original loads a shard as soon as the one before runs out.
  const u64 next_row = batches * shape_.world_size;
  if (rows_passed_ <= next_row) available(next_row - rows_passed_ + 1);
  const auto later = std::ranges::upper_bound(loads_, next_row, {}, &Load::first_row);
  next->first_order_ = first_order_;
  if (later != loads_.begin()) {
    for (u64 i = 0; i < later[-1].reshuffles; ++i) {
      python_shuffle(next->first_order_, reshuffle_seeds_[i]);
    }
    next->unfinished_ = later[-1].unfinished;
  }
  next->order_ = next->first_order_;
  return next;
}

/// Plans a little further, and returns whether there may be more.
bool EsmPaddedRows::plan_more() {
  if (unscanned_.size() > 0) {
    scan(kScanStep);
    return true;
  }
  if (shards_opened_ % shards_.size() == 0 && !unfinished_.empty()) {
    packer_.add(unfinished_);
    unfinished_.clear();
  }
  if (shards_opened_ / shards_.size() < max_epochs_) {
    open_next_shard();
    return true;
  }
  packer_.flush(false);
  while ((rows_passed_ + packer_.rows.size()) % shape_.world_size != 0) {
    packer_.rows.push_back({.pieces = {}, .ragged = true});
  }
  return false;
}

/// Exact mode's version of `plan_more`. It plans a whole shard at once, because how many of a
/// shard's rows the original serves depends on the packed length of all of them.
bool EsmPaddedRows::plan_whole_shard() {
  const bool finished = shards_opened_ / shards_.size() >= max_epochs_;
  if (finished && unfinished_.empty()) return false;
  if (!finished) open_next_shard();
  const u64 rows_before = packer_.rows.size();
  if (scan(kUnlimited) == 0 && !unfinished_.empty()) {
    throw ShardError(corpus_.shards()[current_].file->path(),
                     finished ? "the data ends in an unfinished document" : "it holds no EOS",
                     ", which stops the original loader too. Leave exact=True out to go on.");
  }
  const u64 packed =
      (packer_.rows.size() - rows_before) * shape_.row_tokens + packer_.open_tokens();
  packer_.flush(true);
  packer_.rows.resize(rows_before + shape_.rows_served_of(packed), {.pieces = {}, .ragged = true});
  loads_.push_back({rows_passed_ + rows_before, reshuffle_seeds_.size(), unfinished_});
  return true;
}

void EsmPaddedRows::open_next_shard() {
  current_ = order_[shards_opened_++ % shards_.size()];
  unscanned_ = shards_[current_];
  // The original skips its reshuffle if the pass ends on an empty shard.
  if (shards_opened_ % shards_.size() == 0 && unscanned_.size() > 0) {
    python_shuffle(order_, shards_opened_);
    if (shape_.exact) reshuffle_seeds_.push_back(shards_opened_);
  }
}

/// Scans up to `most_tokens` more of the current shard, packs the documents that end there, and
/// returns how many there were.
u64 EsmPaddedRows::scan(u64 most_tokens) {
  const auto extend = [this](Range tokens) {
    if (!unfinished_.empty() && unfinished_.back().end == tokens.begin) {
      unfinished_.back().end = tokens.end;
    } else if (tokens.size() > 0) {
      unfinished_.push_back(tokens);
    }
  };
  const u64 end = unscanned_.begin + std::min(most_tokens, unscanned_.size());
  u64 documents = 0;
  u32 found[kScanStep];
  while (unscanned_.begin < end) {
    const Range span{unscanned_.begin, std::min(unscanned_.begin + kScanStep, end)};
    u64 hits = 0;
    corpus_.visit(span, scratch_, [&](const std::byte* tokens) {
      hits = corpus_.kernels().find(tokens, span.size(), *corpus_.vocabulary().eos_id, found);
    });
    u64 start = span.begin;
    for (u64 i = 0; i < hits; ++i) {
      extend({start, span.begin + found[i] + 1});
      start = unfinished_.back().end;
      packer_.add(unfinished_);
      unfinished_.clear();
    }
    extend({start, span.end});
    unscanned_.begin = span.end;
    documents += hits;
  }
  return documents;
}

}  // namespace tokenfeed
