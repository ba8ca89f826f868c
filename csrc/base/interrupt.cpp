#include "base/interrupt.h"

#include <exception>
#include <utility>

namespace tokenfeed {
namespace {

thread_local InterruptScope* innermost = nullptr;

struct Stopped : std::exception {};

}  // namespace

InterruptScope::InterruptScope(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost, this)) {}

InterruptScope::InterruptScope(const std::atomic<bool>& stop)
    : InterruptScope([&stop] {
        if (stop) throw Stopped();
      }) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

void check_interrupt() {
  if (innermost != nullptr) innermost->poll_();
}

}  // namespace tokenfeed
