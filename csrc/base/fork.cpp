#include "base/fork.h"

#include <pthread.h>

namespace tokenfeed {
namespace {

// Goes up by one in each forked child, which has only one thread at that point, so it needs no
// lock. Reading it is cheaper than calling getpid().
u64 forks = 0;
[[maybe_unused]] const int counts_forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

ProcessMark::ProcessMark() : forks_(forks) {}

bool ProcessMark::is_inherited() const { return forks_ != forks; }

}  // namespace tokenfeed
