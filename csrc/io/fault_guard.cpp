#include "io/fault_guard.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

// This file uses atomics and no mutex: a signal handler can't lock one, and a forked child might
// find one locked for ever.
namespace tokenfeed {
namespace {

std::array<GuardedRange, kMaxMappings> ranges;
std::atomic<u64> num_taken = 0;
std::atomic<u64> next_range = 0;

std::array<struct sigaction, 8> displaced;  // The handlers that ours replaced, oldest first.
std::atomic<u64> num_displaced = 0;

/// If `address` is in one of our mappings, replaces that mapping with zeros and returns true.
bool absorb(const std::byte* address) {
  for (GuardedRange& range : ranges) {
    std::byte* const begin = range.begin;
    if (begin == nullptr || address < begin || address >= begin + range.size) continue;
    has_any_faulted = range.faulted = true;
    // Other threads may be reading this mapping; `faulted` tells them to discard what they read. We
    // make the system call directly, because ThreadSanitizer's wrapper of mmap would report a race,
    // and no library's wrapper has to be safe in a signal handler.
    constexpr long kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    return syscall(SYS_mmap, begin, u64{range.size}, long{PROT_READ}, kFlags, -1L, 0L) != -1;
  }
  return false;
}

/// Passes a SIGBUS that is not ours to the handlers in `displaced`, latest first. After the last of
/// them comes the default action, which ends the process. A displaced handler may:
/// - hand the signal back to ours, which it had saved as the previous handler. `depth` counts these
///   nested calls, so that each goes to the next older handler.
/// - return with nothing done, because it has since been disabled. The same fault then comes again,
///   and after `kPatience` such `repeats` the next older handler is tried.
/// - recover with longjmp, and never return to us. So each fresh fault resets `depth`.
void pass_on(int signal, siginfo_t* info, void* context) {
  constexpr u64 kPatience = 1000;
  // Our mark in si_errno on a fault that we have already passed on. The kernel leaves it at 0.
  constexpr int kPassedOn = EFAULT;
  static std::atomic<u64> depth = 0;
  static std::atomic<u64> repeats = 0;
  static std::atomic<void*> returned_from = nullptr;
  const bool is_fault = info->si_code > 0;
  if (is_fault && std::exchange(info->si_errno, kPassedOn) != kPassedOn) {
    depth = 0;
    repeats = returned_from.exchange(nullptr) == info->si_addr ? repeats + 1 : 0;
  }

  const u64 skipped = depth++ + repeats / kPatience;
  struct sigaction next = {};
  if (const u64 count = num_displaced; skipped < count) next = displaced[count - 1 - skipped];
  if (next.sa_handler == SIG_DFL || (next.sa_handler == SIG_IGN && is_fault)) {
    std::signal(signal, SIG_DFL);
    raise(signal);
  } else if (next.sa_flags & SA_SIGINFO) {
    next.sa_sigaction(signal, info, context);
  } else if (next.sa_handler != SIG_IGN) {
    next.sa_handler(signal);
  }
  if (depth > 0) --depth;
  if (is_fault) returned_from = info->si_addr;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int error = errno;
  if (info->si_code <= 0 || !absorb(static_cast<std::byte*>(info->si_addr))) {
    pass_on(signal, info, context);
  }
  errno = error;
}

bool is_ours(const struct sigaction& action) { return action.sa_sigaction == on_bus_error; }

}  // namespace

GuardedRange* reserve_guard() {
  if (num_taken++ >= kMaxMappings) {
    --num_taken;
    return nullptr;
  }
  while (true) {
    GuardedRange& range = ranges[next_range++ % kMaxMappings];
    if (!range.taken.exchange(true)) return &range;
  }
}

void release_guard(GuardedRange* range) {
  range->begin = nullptr;
  range->faulted = false;
  range->taken = false;
  --num_taken;
}

void keep_guard_installed() {
  struct sigaction found;
  if (sigaction(SIGBUS, nullptr, &found) != 0 || is_ours(found)) return;
  // A spin lock that holds the process id, so that a forked child doesn't wait for its parent.
  static std::atomic<pid_t> installer = 0;
  while (installer.exchange(getpid()) == getpid()) sched_yield();
  if (sigaction(SIGBUS, nullptr, &found) == 0 && !is_ours(found)) {
    const auto is_same = [&](const auto& other) { return other.sa_handler == found.sa_handler; };
    const auto end = std::remove_if(displaced.begin(), displaced.begin() + num_displaced, is_same);
    const u64 at = std::min(static_cast<u64>(end - displaced.begin()), displaced.size() - 1);
    displaced[at] = found;
    num_displaced = at + 1;
    struct sigaction ours = {};
    ours.sa_sigaction = on_bus_error;
    ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    sigaction(SIGBUS, &ours, nullptr);
  }
  installer = 0;
}

}  // namespace tokenfeed
