#pragma once

#include <memory>
#include <vector>

#include "plan/order.h"
#include "plan/schedule.h"
#include "stream/row_source.h"
#include "stream/source.h"

namespace tokenfeed {

/// For each source, the most lanes that order 2 gives it: about its weight's share of `lanes`.
/// The weights add up to `scale`, but for rounding.
std::vector<u64> lanes_of(const std::vector<Source>& sources, u64 lanes, u64 scale);

/// The rows of order 2 from `place` up to `end_row`, with each rank's share of a batch chosen by
/// `LaneSort`. `lanes` is what `lanes_of` gave.
std::shared_ptr<RowSource> lane_rows(const std::vector<Source>& sources, const Order& order,
                                     const Schedule& schedule, const std::vector<u64>& lanes,
                                     Place place, u64 end_row);

}  // namespace tokenfeed
