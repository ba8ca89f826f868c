#include "compat/esm_packer.h"

#include <algorithm>
#include <utility>

namespace tokenfeed {

void EsmPacker::add(const std::vector<Range>& document) {
  u64 length = 0;
  for (const Range& part : document) length += part.size();
  if (open_tokens_ + length >= row_tokens_ && (open_tokens_ > 0 || closes_empty_rows_)) close();
  if (length < row_tokens_) {
    for (const Range& part : document) append(part);
    return;
  }
  const u64 share = length == row_tokens_ ? length : ceil_div(length, length / row_tokens_ + 1);
  for (Range part : document) {
    while (part.size() > 0) {
      const u64 end = part.begin + std::min(part.size(), share - open_tokens_);
      append({std::exchange(part.begin, end), end});
      if (open_tokens_ == share) close();
    }
  }
  flush(false);
}

void EsmPacker::flush(bool ragged) {
  if (open_tokens_ > 0) close(ragged);
}

void EsmPacker::append(Range tokens) {
  if (open_.empty() || open_.back().end() != tokens.begin) open_.push_back({tokens.begin});
  open_.back().length += static_cast<u32>(tokens.size());
  open_tokens_ += tokens.size();
}

void EsmPacker::close(bool ragged) {
  rows.push_back({std::exchange(open_, {}), ragged});
  open_tokens_ = 0;
}

}  // namespace tokenfeed
