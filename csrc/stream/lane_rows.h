#pragma once

#include <memory>
#include <vector>

#include "plan/order.h"
#include "plan/schedule.h"
#include "stream/row_source.h"
#include "stream/source.h"

namespace tokenfeed {

/// For each source, the most lanes that order 2 gives it: about its weight's share of `lanes`.
std::vector<u64> lanes_of(const std::vector<Source>& sources, u64 lanes);

/// The rows of order 2 from `place` on, with each rank's share of a batch chosen by `LaneSort`.
/// Unless `endless`, there is one source, and the rows end with its epoch.
std::shared_ptr<RowSource> lane_rows(const std::vector<Source>& sources, const Order& order,
                                     const Schedule& schedule, bool endless, Place place);

}  // namespace tokenfeed
