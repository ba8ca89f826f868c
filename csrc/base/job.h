#pragma once

#include <functional>
#include <memory>

#include "base/numbers.h"

namespace tokenfeed {

/// The most jobs that run at once in a process, besides those that `wait` runs itself.
inline constexpr u64 kMostJobs = 64;

/// Work that mostly waits for a slow read, and so is done on another thread, beside other jobs.
/// Jobs begin in the order in which they were made. Their threads end when there are none left.
class Job {
 public:
  /// `work` may outlive this object, and so must own all that it uses, unless `join` is called.
  explicit Job(std::function<void()> work);
  Job(Job&&) = default;
  ~Job() { abandon(); }

  /// Moves the job to the front of the queue.
  void hurry();

  /// Returns when the work is done, or throws its error. If no thread was free for it, this one
  /// does it. Otherwise it goes on even if the wait is interrupted.
  void wait();

  /// Tells the work to end at its next `check_interrupt()`, or not to begin.
  void abandon();
  /// Waits until abandoned work has ended.
  void join();

  struct State;

 private:
  std::shared_ptr<State> state_;
  bool has_thread_ = false;
};

/// Calls `fn(i)` for each i below `count`, many at once. If a call throws, so does this.
void in_parallel(u64 count, const std::function<void(u64)>& fn);

}  // namespace tokenfeed
