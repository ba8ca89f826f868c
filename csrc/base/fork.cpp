#include "base/fork.h"

#include <pthread.h>

namespace tokenfeed {
namespace {

// Written only by a new child, while it has one thread. Cheaper to read than getpid().
u64 forks = 0;
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

ProcessMark::ProcessMark() : forks_(forks) {}

bool ProcessMark::is_inherited() const { return forks_ != forks; }

}  // namespace tokenfeed
