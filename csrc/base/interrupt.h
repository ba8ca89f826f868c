#pragma once

#include <functional>

namespace tokenfeed {

/// While this object lives, `check_interrupt()` on the same thread calls `poll`. To stop the work,
/// `poll` throws.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> poll);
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
