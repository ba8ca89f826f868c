#pragma once

#include <sched.h>

#include "base/numbers.h"

namespace tokenfeed {

/// On how many CPUs the calling thread may run.
u64 count_allowed_cpus();

/// Keeps the calling thread off one CPU, if it is allowed to use others.
///
/// Linux tends to wake a thread on the CPU of the thread that woke it. A worker is woken by the
/// training loop, so it would take turns with that loop on one CPU instead of running beside it.
///
/// With TOKENFEED_AFFINITY=0 in the environment, this class changes nothing.
class CpuAvoider {
 public:
  /// If OpenMP has bound this thread's creator, as OMP_PROC_BIND=true does, this thread has
  /// inherited that binding. It is given all the job's CPUs instead.
  CpuAvoider();

  /// Keeps off `cpu` from here on, instead of the CPU avoided before. A negative `cpu` means none.
  void avoid(int cpu);

 private:
  bool is_off_;
  int asked_ = -1;
  cpu_set_t allowed_{};   ///< The CPUs that the user or the job's launcher gave this thread.
  cpu_set_t narrowed_{};  ///< `allowed_` without the avoided CPU.
};

}  // namespace tokenfeed
