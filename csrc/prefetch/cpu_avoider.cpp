#include "prefetch/cpu_avoider.h"

#include <unistd.h>

#include <cstddef>

namespace tokenfeed {

// Only speed depends on these calls, so their failure is no error.
void CpuAvoider::avoid(int cpu) {
  if (avoids(cpu)) return;
  asked_ = cpu;
  cpu_set_t found;
  cpu_set_t main_threads;
  if (sched_getaffinity(0, sizeof found, &found) != 0) return;
  if (sched_getaffinity(getpid(), sizeof main_threads, &main_threads) != 0) return;
  // If this thread's CPUs are not those that we chose, someone else has set them, so they are the
  // new `allowed_`. They also are if the main thread has the same ones: `taskset --all-tasks` may
  // have given the whole process the very set that we chose.
  if (!CPU_EQUAL(&found, &narrowed_) || CPU_EQUAL(&found, &main_threads)) allowed_ = found;
  narrowed_ = allowed_;
  if (cpu >= 0 && CPU_COUNT(&allowed_) > 1) CPU_CLR(static_cast<std::size_t>(cpu), &narrowed_);
  if (!CPU_EQUAL(&found, &narrowed_)) sched_setaffinity(0, sizeof narrowed_, &narrowed_);
}

}  // namespace tokenfeed
