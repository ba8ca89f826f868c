#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <utility>

namespace tokenfeed {

/// How often a thread that is waiting for another calls `check_interrupt()`.
inline constexpr std::chrono::milliseconds kPollInterval{50};

/// While this object lives, `check_interrupt()` on the same thread calls `poll`. To stop the work,
/// `poll` throws.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> poll)
      : poll_(std::move(poll)), outer_(std::exchange(innermost_, this)) {}

  /// Stops the work once `stop` is true.
  explicit InterruptScope(const std::atomic<bool>& stop)
      : InterruptScope([&stop] {
          if (stop) throw Stopped();
        }) {}

  ~InterruptScope() { innermost_ = outer_; }
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  friend void check_interrupt();

  struct Stopped : std::exception {};

  static inline thread_local InterruptScope* innermost_ = nullptr;
  std::function<void()> poll_;
  InterruptScope* outer_;
};

/// Every loop whose length depends on the data calls this, so that Ctrl-C and close() are prompt.
inline void check_interrupt() {
  if (InterruptScope::innermost_ != nullptr) InterruptScope::innermost_->poll_();
}

}  // namespace tokenfeed
