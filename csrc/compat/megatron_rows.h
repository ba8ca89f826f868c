#pragma once

#include <memory>
#include <vector>

#include "compat/megatron_order.h"
#include "stream/row_source.h"

namespace tokenfeed {

struct MegatronBlend {
  std::vector<std::shared_ptr<const MegatronOrder>> sources;
  std::vector<double> weights;
  u64 size = 0;
  bool exhaustive = false;  ///< A source that is used up leaves the blend.
};

/// The blend's samples from number `first` on, one to a row. If `end_with_target`, a sample's last
/// token is only a target; see `Rows::end_with_target`.
std::shared_ptr<RowSource> megatron_rows(MegatronBlend blend, u64 first, bool end_with_target);

}  // namespace tokenfeed
