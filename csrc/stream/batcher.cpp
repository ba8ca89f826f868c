#include "stream/batcher.h"

namespace tokenfeed {

std::optional<BatchPlan> Batcher::next() {
  if (planned_ == slicing_.max_batches) return std::nullopt;
  const u64 full = std::min(slicing_.batch_size * slicing_.world_size, slicing_.max_rows);
  const u64 rows = source_->available(full);
  if (rows == 0 || (rows < full && slicing_.drop_last)) return std::nullopt;

  // An epoch's last global batch may be short. Its rows are shared evenly, and the lowest ranks get
  // those left over: 10 rows on 4 ranks are 3, 3, 2 and 2.
  const u64 each = rows / slicing_.world_size;
  const u64 odd = rows % slicing_.world_size;
  const u64 before = slicing_.rank * each + std::min(slicing_.rank, odd);
  const u64 own = each + (slicing_.rank < odd);
  BatchPlan plan;
  source_->deal(rows, {before, before + own}, plan.rows,
                with_other_ranks_ ? &plan.other_ranks : nullptr);
  ++planned_;
  return plan;
}

}  // namespace tokenfeed
