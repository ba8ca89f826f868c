#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

/// The way to the process that reads URLs, which runs python/tokenfeed/_fetcher/. The process is
/// started at the first question, again if it has died, and anew in a forked child. It ends with
/// this object, or with this process. Any number of threads may ask at once.
class Fetcher {
 public:
  /// Gives the memory for `size` bytes of an answer, from its byte `offset` on.
  using Room = std::function<void*(u64 offset, u64 size)>;

  Fetcher(std::vector<std::string> command, std::vector<std::string> environment)
      : command_(std::move(command)), environment_(std::move(environment)) {}

  /// Waits for an answer, while calling `check_interrupt()`. Python has written `settings` and
  /// `question`, and only the other process reads them. A failure is a ShardError that names `url`.
  void ask(std::string_view url, std::string_view settings, std::string_view question, Range bytes,
           const Room& room);

 private:
  class Process;

  std::shared_ptr<Process> process_other_than(const std::shared_ptr<Process>& dead);

  std::vector<std::string> command_;
  std::vector<std::string> environment_;
  std::shared_ptr<Process> process_;
};

/// A fetcher, with the settings for one corpus's URLs, such as its keys.
struct Store {
  std::shared_ptr<Fetcher> fetcher;
  std::string settings;
};

/// One version of the file at a URL.
struct RemoteFile {
  std::shared_ptr<const Store> store;
  std::string question;  ///< Tells the fetcher to read this file, unless it has changed.
  u64 size;

  void read(std::string_view url, Range bytes, std::byte* out) const;
};

}  // namespace tokenfeed
