#include "base/thread.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <future>

#include "base/interrupt.h"

namespace tokenfeed {
namespace {

/// Blocks most signals on this thread while it lives. Threads started meanwhile inherit that.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int own : {SIGBUS, SIGSEGV, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, own);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> work) {
  const SignalsBlocked blocked;
  return std::thread([name, work = std::move(work)] {
    pthread_setname_np(pthread_self(), name);
    work();
  });
}

void run_aside(std::function<void()> work) {
  const auto abandoned = std::make_shared<std::atomic<bool>>(false);
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
  std::future<void> done = task->get_future();
  std::thread thread = start_thread("tokenfeed-read", [task, abandoned] {
    const InterruptScope scope(*abandoned);
    (*task)();
  });
  try {
    while (done.wait_for(kPollInterval) != std::future_status::ready) check_interrupt();
  } catch (...) {
    *abandoned = true;
    thread.detach();
    throw;
  }
  thread.join();
  done.get();
}

}  // namespace tokenfeed
