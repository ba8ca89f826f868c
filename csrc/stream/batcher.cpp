#include "stream/batcher.h"

#include <utility>

namespace tokenfeed {

Batcher::Batcher(std::shared_ptr<RowSource> source, const Slicing& slicing, bool with_other_ranks)
    : source_(std::move(source)), slicing_(slicing), with_other_ranks_(with_other_ranks) {
  if (slicing.balance) {
    balancer_.emplace(source_->corpora(), slicing.balance->order);
    source_->expect_boundaries();
  }
  if (slicing.max_batches <= (slicing.balance ? slicing.balance->steps : 1))
    source_->expect_little();
}

std::optional<BatchPlan> Batcher::next() {
  BatchPlan plan;
  if (!balancer_) {
    Rows* const others = with_other_ranks_ ? &plan.other_ranks : nullptr;
    if (!deal(slicing_.rank, slicing_.world_size, plan.rows, others)) return std::nullopt;
    return plan;
  }
  if (balanced_.empty()) plan_update();
  if (balanced_.empty()) return std::nullopt;
  plan = std::move(balanced_.front());
  balanced_.pop_front();
  return plan;
}

bool Batcher::deal(u64 rank, u64 ranks, Rows& out, Rows* others) {
  if (planned_ == slicing_.max_batches) return false;
  const u64 full = std::min(slicing_.batch_size * slicing_.world_size, slicing_.max_rows);
  const u64 rows = source_->available(full);
  if (rows == 0 || (rows < full && slicing_.drop_last)) return false;

  // An epoch's last global batch may be short. Its rows are shared evenly, and the lowest ranks get
  // those left over: 10 rows on 4 ranks are 3, 3, 2 and 2.
  const u64 each = rows / ranks;
  const u64 odd = rows % ranks;
  const u64 before = rank * each + std::min(rank, odd);
  if (out.size() == 0) out.reserve(each + 1);
  source_->deal(rows, {before, before + each + (rank < odd)}, out, others);
  ++planned_;
  return true;
}

// The first step gets the costliest rows. They are dealt in laps, forwards and backwards in turn:
// rows 0 to 5 of the sorted update go to ranks 0 1 2 2 1 0.
void Batcher::plan_update() {
  Balance& balance = *slicing_.balance;
  // A group of `ranks` ranks pools its rows. In order 1 that is all of them. In order 2 each rank
  // is a group by itself, as it has planned only its own blocks.
  const u64 ranks = balance.order.has_blocks() ? 1 : slicing_.world_size;
  const u64 rank = slicing_.rank % ranks;
  std::vector<u64> ends;  // For each step, the rows up to its end.
  while (ends.size() < balance.steps &&
         deal(slicing_.rank / ranks, slicing_.world_size / ranks, update_, nullptr)) {
    ends.push_back(update_.size());
  }
  const std::vector<u64> sorted = balancer_->sorted(update_);
  u64 dealt = 0;
  bool is_backwards = false;
  for (const u64 end : ends) {
    BatchPlan plan;
    for (; dealt < end; is_backwards = !is_backwards) {
      const u64 lap = std::min(ranks, end - dealt);
      for (u64 i = 0; i < lap; ++i, ++dealt) {
        const bool is_own = rank == (is_backwards ? lap - 1 - i : i);
        if (!is_own && !with_other_ranks_) continue;
        (is_own ? plan.rows : plan.other_ranks).add_row_of(update_, sorted[dealt]);
      }
    }
    if (balance.skipped > 0) {
      --balance.skipped;
    } else {
      balanced_.push_back(std::move(plan));
    }
  }
  if (!balanced_.empty()) balanced_.front().rows.count_fetched(update_.fetched_bytes());
  update_.clear();
}

}  // namespace tokenfeed
