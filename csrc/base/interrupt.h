#pragma once

#include <functional>

namespace tokenfeed {

/// While it lives, `check_interrupt()` on this thread calls `poll`, which throws to stop the work.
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
