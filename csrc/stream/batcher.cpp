#include "stream/batcher.h"

#include <utility>

namespace tokenfeed {
namespace {

/// A rank's places in a global batch. An epoch's last one may be short. Its rows are shared evenly,
/// and the lowest ranks get those left over: 10 rows on 4 ranks are 3, 3, 2 and 2.
Range places_of(u64 rank, u64 ranks, u64 rows) {
  const u64 each = rows / ranks;
  const u64 odd = rows % ranks;
  const u64 before = rank * each + std::min(rank, odd);
  return {before, before + each + (rank < odd)};
}

}  // namespace

Batcher::Batcher(std::shared_ptr<RowSource> source, const Slicing& slicing, bool with_other_ranks)
    : source_(std::move(source)), slicing_(slicing), with_other_ranks_(with_other_ranks) {
  if (slicing.balance) {
    if (slicing.balance->ranks == 0) slicing_.balance->ranks = slicing.world_size;
    corpora_ = source_->corpora();
    source_->expect_boundaries();
  }
  if (slicing.max_batches <= (slicing.balance ? slicing.balance->steps : 1))
    source_->expect_little();
  source_->expect_at_most(slicing.max_batches);
}

std::optional<BatchPlan> Batcher::next() {
  if (!slicing_.balance) {
    const u64 rows = begin_step();
    if (rows == 0) return std::nullopt;
    BatchPlan plan = empty_plan(rows);
    const Range own = own_places(rows);
    plan.rows.reserve(own.size() + 1);
    source_->deal(rows, own, plan.rows, with_other_ranks_ ? &plan.other_ranks : nullptr);
    return plan;
  }
  if (balanced_.empty()) plan_update();
  if (balanced_.empty()) return std::nullopt;
  BatchPlan plan = std::move(balanced_.front());
  balanced_.pop_front();
  return plan;
}

u64 Batcher::begin_step() {
  if (planned_ == slicing_.max_batches) return 0;
  const u64 full = std::min(slicing_.batch_size * slicing_.world_size, slicing_.max_rows);
  const u64 rows = source_->available(full);
  if (rows == 0 || (rows < full && slicing_.drop_last)) return 0;
  ++planned_;
  return rows;
}

Range Batcher::own_places(u64 rows) const {
  return places_of(slicing_.rank, slicing_.world_size, rows);
}

BatchPlan Batcher::empty_plan(u64 rows) const {
  const u64 ranks = slicing_.world_size;
  BatchPlan plan;
  plan.busy_share = static_cast<double>(std::min(rows, ranks)) / static_cast<double>(ranks);
  return plan;
}

// In order 1 all ranks pool their rows. In order 2 each rank sorts its own, as it has planned only
// its own blocks. It repeats the other ranks' work only if it must know their rows.
void Batcher::plan_update() {
  Balance& balance = *slicing_.balance;
  const bool is_pooled = !balance.order.has_blocks();
  const bool sees_all = with_other_ranks_ || balance.ranks != slicing_.world_size;
  std::vector<u64> sizes;
  for (u64 rows = 0; sizes.size() < balance.steps && (rows = begin_step()) > 0;) {
    sizes.push_back(rows);
    if (!is_pooled && sees_all) {
      gather_all(rows);
    } else {
      source_->deal(rows, is_pooled ? Range{0, rows} : own_places(rows), update_, nullptr);
    }
  }
  std::vector<u64> sorted = sorted_by_cost(update_, corpora_, balance);
  if (is_pooled) {
    deal_in_laps(sizes, sorted);
  } else {
    const Range own{slicing_.rank, slicing_.rank + 1};
    deal_within_ranks(sizes, std::move(sorted), sees_all ? Range{0, balance.ranks} : own);
  }
  for (; balance.skipped > 0 && !balanced_.empty(); --balance.skipped) balanced_.pop_front();
  if (!balanced_.empty()) balanced_.front().rows.count_fetched(update_.fetched_bytes());
  update_.clear();
}

void Batcher::gather_all(u64 rows) {
  // Only the rank's own rows are asked for as such, as the source keeps copies of their blocks.
  const Range places = own_places(rows);
  Rows own, others;
  source_->deal(rows, places, own, &others);
  for (u64 place = 0, other = 0; place < rows; ++place) {
    places.contains(place) ? update_.add_row_of(own, place - places.begin)
                           : update_.add_row_of(others, other++);
  }
  update_.count_fetched(own.fetched_bytes());
}

// The first step gets the costliest rows. They are dealt in laps, forwards and backwards in turn:
// rows 0 to 5 of the sorted update go to ranks 0 1 2 2 1 0.
void Batcher::deal_in_laps(const std::vector<u64>& sizes, const std::vector<u64>& sorted) {
  auto row = sorted.begin();
  bool is_backwards = false;
  for (u64 left : sizes) {
    balanced_.push_back(empty_plan(left));
    for (; left > 0; is_backwards = !is_backwards) {
      const u64 lap = std::min(slicing_.world_size, left);
      for (u64 i = 0; i < lap; ++i) give(*row++, slicing_.rank == (is_backwards ? lap - 1 - i : i));
      left -= lap;
    }
  }
}

// `update_` has the rows of these `ranks`. Each keeps its places, and fills them costliest first.
void Batcher::deal_within_ranks(const std::vector<u64>& sizes, std::vector<u64> sorted,
                                Range ranks) {
  const auto places = [&](u64 rank, u64 rows) {
    return places_of(rank, slicing_.balance->ranks, rows);
  };
  std::vector<u64> owners;
  for (const u64 rows : sizes) {
    for (u64 rank = ranks.begin; rank < ranks.end; ++rank) {
      owners.insert(owners.end(), places(rank, rows).size(), rank - ranks.begin);
    }
  }
  std::vector<std::vector<u64>> left(ranks.size());  // Each rank's rows, the costliest last.
  for (; !sorted.empty(); sorted.pop_back()) left[owners[sorted.back()]].push_back(sorted.back());
  for (const u64 rows : sizes) {
    balanced_.push_back(empty_plan(rows));
    const Range own = own_places(rows);
    for (u64 rank = ranks.begin; rank < ranks.end; ++rank) {
      std::vector<u64>& its = left[rank - ranks.begin];
      const auto [begin, end] = places(rank, rows);
      for (u64 place = begin; place < end; ++place, its.pop_back()) {
        give(its.back(), own.contains(place));
      }
    }
  }
}

/// Adds a row of `update_` to the last batch of `balanced_`.
void Batcher::give(u64 row, bool is_own) {
  BatchPlan& plan = balanced_.back();
  if (is_own || with_other_ranks_) (is_own ? plan.rows : plan.other_ranks).add_row_of(update_, row);
}

}  // namespace tokenfeed
