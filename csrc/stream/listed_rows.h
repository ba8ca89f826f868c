#pragma once

#include <memory>
#include <vector>

#include "stream/row_source.h"

namespace tokenfeed {

/// A source of rows that were planned elsewhere, such as in Python. Each row is `per_row`
/// consecutive entries of `pieces`. If `end_with_target`, empty pieces are left out, and a row's
/// last token is only a target; see `Rows::end_with_target`.
std::shared_ptr<RowSource> listed_rows(Corpus corpus, std::vector<Piece> pieces, u64 per_row,
                                       bool end_with_target);

}  // namespace tokenfeed
