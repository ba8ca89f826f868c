#pragma once

#include <sched.h>

namespace tokenfeed {

/// Keeps the calling thread off one CPU, if it is allowed to use others.
///
/// Linux tends to wake a thread on the CPU of the thread that woke it. A worker is woken by the
/// training loop, so it would take turns with that loop on one CPU instead of running beside it.
class CpuAvoider {
 public:
  bool avoids(int cpu) const { return cpu == asked_; }

  /// Keeps off `cpu` from here on, instead of the CPU avoided before. A negative `cpu` means none.
  void avoid(int cpu);

 private:
  int asked_ = -1;
  cpu_set_t allowed_{};   ///< The CPUs that the user or the job's launcher gave this thread.
  cpu_set_t narrowed_{};  ///< `allowed_` without the avoided CPU.
};

}  // namespace tokenfeed
