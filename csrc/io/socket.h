#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "base/fork.h"
#include "base/numbers.h"

namespace tokenfeed {

/// One end of a connection between two processes on this machine. A forked child does not inherit
/// it, so the other end sees it close as soon as this process ends.
class Socket {
 public:
  /// Thrown if the other end has been closed.
  struct Closed : std::exception {};

  /// Throws std::system_error if the process may open no more files.
  static std::array<std::unique_ptr<Socket>, 2> pair();

  ~Socket();
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;

  int number() const { return number_; }

  // These three call `check_interrupt()` while they wait.
  void send(std::string_view bytes) const;
  /// Gives the process at the other end a copy of `other`.
  void send(const Socket& other) const;
  void receive(void* out, u64 size) const;

 private:
  explicit Socket(int number) : number_(number) {}

  template <class Fn>
  u64 when_ready(short event, Fn&& transfer) const;

  int number_;
  ProcessMark process_;
};

}  // namespace tokenfeed
