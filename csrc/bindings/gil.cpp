#include <unistd.h>

#include <chrono>

#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "io/witness.h"

namespace tokenfeed {
namespace {

/// While Python shuts down, it ends a daemon thread that asks for the GIL by unwinding its stack.
/// That would abort the process, so such a thread sleeps here until the exit instead.
void take_gil(PyThreadState* state) {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      while (unwinding) pause();
    }
  } sleeper;
  PyEval_RestoreThread(state);
  sleeper.unwinding = false;
}

}  // namespace

void run_without_gil(const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kSignalInterval = std::chrono::milliseconds(40);
  struct Signalled : std::exception {};

  Clock::time_point checked = Clock::now();
  PyThreadState* const state = PyEval_SaveThread();
  std::exception_ptr error;
  bool signalled = false;
  try {
    const InterruptScope scope([&] {
      if (Clock::now() - checked < kSignalInterval) return;
      take_gil(state);
      signalled = PyErr_CheckSignals() != 0;
      PyEval_SaveThread();
      if (signalled) throw Signalled();
      checked = Clock::now();
    });
    verified(work);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  take_gil(state);
  if (signalled) throw py::error_already_set();
  if (error) std::rethrow_exception(error);
}

}  // namespace tokenfeed
