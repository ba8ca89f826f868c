#pragma once

#include <functional>
#include <thread>

namespace tokenfeed {

/// Starts a thread that shows as `name` in `top`. It blocks most signals, so that Ctrl-C goes to a
/// thread that Python knows.
std::thread start_thread(const char* name, std::function<void()> work);

/// Runs `work` on a thread of its own, and waits for it while calling `check_interrupt()`. So the
/// wait can be interrupted even if `work` is stuck in a read. `work` is then left to end by itself,
/// and therefore must own everything that it uses.
void run_aside(std::function<void()> work);

}  // namespace tokenfeed
