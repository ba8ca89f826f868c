#include <unistd.h>

#include <chrono>

#include "base/interrupt.h"
#include "bindings/bindings.h"

namespace tokenfeed {
namespace {

/// Takes the GIL back. If a daemon thread asks for the GIL while Python shuts down, Python ends
/// that thread by unwinding its stack, which would abort the process. So `Sleeper` halts the
/// unwinding, and the thread sleeps until the process exits.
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
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  take_gil(state);
  if (signalled) throw py::error_already_set();
  if (error) std::rethrow_exception(error);
}

}  // namespace tokenfeed
