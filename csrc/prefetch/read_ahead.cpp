#include "prefetch/read_ahead.h"

#include <sys/resource.h>

#include "base/interrupt.h"

namespace tokenfeed {
namespace {

constexpr u64 kMostNeedless = 16;
constexpr u64 kLongestPause = 64;

long blocks_read_by_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock;
}

/// Whether reading a corpus from start to end reads most of its files in that way.
bool is_like_its_files(const Corpus& corpus) {
  const Selection* const selection = corpus.selection();
  return selection == nullptr ||
         (selection->is_in_order() && 2 * corpus.size() >= corpus.range().size());
}

}  // namespace

// Hints are left out only if `all_local_`. Some network file systems don't count their reads in
// `getrusage`, so their hints would seem needless.
ReadAhead::ReadAhead(const std::vector<Corpus>& corpora)
    : corpora_(corpora), all_local_(std::ranges::all_of(corpora, &Corpus::is_local)) {}

void ReadAhead::announce(const Rows& rows) {
  if (all_local_ && follows_on(rows)) return;
  if (to_skip_ > 0) {
    --to_skip_;
    return;
  }
  const long before = blocks_read_by_thread();
  hint(rows);
  needless_ = all_local_ && blocks_read_by_thread() == before ? needless_ + 1 : 0;
  if (needless_ > kMostNeedless)
    to_skip_ = std::min(8 * (needless_ - kMostNeedless), kLongestPause);
}

/// Whether the batch's tokens are consecutive, and start where the last batch ended. The kernel
/// then reads ahead by itself, into large pages. Hints would make it use small pages, at several
/// times the cost.
bool ReadAhead::follows_on(const Rows& rows) {
  bool follows = true;
  for (u64 i = 0; i < rows.size(); ++i) {
    follows &= is_like_its_files(corpora_[static_cast<u64>(rows.row(i).source)]);
    for (const Piece& piece : rows.pieces(i)) {
      follows &= rows.row(i).source == last_source_ && piece.start == last_end_;
      last_source_ = rows.row(i).source;
      last_end_ = piece.end();
    }
  }
  return follows;
}

/// Disks are quickest with large requests, so pieces that follow one another share one hint.
void ReadAhead::hint(const Rows& rows) const {
  const Corpus* corpus = nullptr;
  Range span;
  const auto send = [&] {
    // One more token is included, the last one's target. If its page were missing, the page fault
    // would make the kernel read hundreds of other pages too.
    if (span.size() > 0) corpus->will_need({span.begin, std::min(span.end + 1, corpus->size())});
  };
  for (u64 i = 0; i < rows.size(); ++i) {
    check_interrupt();
    const Corpus* const own = &corpora_[static_cast<u64>(rows.row(i).source)];
    if (rows.row(i).excerpt != nullptr || own->is_distant()) continue;
    for (const Piece& piece : rows.pieces(i)) {
      if (own != corpus || piece.start != span.end) {
        send();
        corpus = own;
        span.begin = piece.start;
      }
      span.end = piece.end();
    }
  }
  send();
}

}  // namespace tokenfeed
