#pragma once

#include <sched.h>

namespace tokenfeed {

/// Keeps a worker thread off one CPU, if it may use others.
///
/// Schedulers like to wake a thread on its waker's CPU. There a worker would hold up the training
/// loop that it is meant to work beside.
class CpuAvoider {
 public:
  bool avoids(int cpu) const { return cpu == asked_; }

  /// Frees the CPU that was avoided until now. A negative one stands for none.
  void avoid(int cpu);

 private:
  int asked_ = -1;
  cpu_set_t allowed_{};   ///< What the user, or the job's launcher, gave this thread.
  cpu_set_t narrowed_{};  ///< What we made of that.
};

}  // namespace tokenfeed
