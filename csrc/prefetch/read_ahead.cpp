#include "prefetch/read_ahead.h"

#include <sys/resource.h>

#include "base/error.h"

namespace tokenfeed {
namespace {

constexpr u64 kPatience = 16;
constexpr u64 kLongestPause = 64;

long blocks_read_by_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock;
}

}  // namespace

void ReadAhead::announce(const Rows& rows) {
  if (to_skip_ > 0) {
    --to_skip_;
    return;
  }
  const long before = blocks_read_by_thread();
  try {
    for (u64 i = 0; i < rows.size(); ++i) {
      for_each_run(rows.pieces(i), [&](const Piece& run) {
        corpora_[static_cast<u64>(rows.row(i).source)].will_need({run.start, run.end()});
      });
    }
  } catch (const ShardError&) {
    // A hint may fail. If the file is still unreadable when the rows are filled, that reports it.
  }
  needless_ = blocks_read_by_thread() == before ? needless_ + 1 : 0;
  if (needless_ > kPatience) to_skip_ = std::min(8 * (needless_ - kPatience), kLongestPause);
}

}  // namespace tokenfeed
