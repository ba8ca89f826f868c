#pragma once

#include <atomic>
#include <chrono>
#include <functional>

namespace tokenfeed {

/// How often a thread that is waiting for another calls `check_interrupt()`.
inline constexpr std::chrono::milliseconds kPollInterval{50};

/// While this object lives, `check_interrupt()` on the same thread calls `poll`. To stop the work,
/// `poll` throws.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> poll);
  /// Stops the work once `stop` is true.
  explicit InterruptScope(const std::atomic<bool>& stop);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  friend void check_interrupt();

  std::function<void()> poll_;
  InterruptScope* outer_;
};

/// Every loop whose length depends on the data calls this, so that Ctrl-C and close() are prompt.
void check_interrupt();

}  // namespace tokenfeed
