#include "io/fetcher.h"

#include <pthread.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "io/socket.h"

namespace tokenfeed {
namespace {

// python/tokenfeed/_fetcher/serve.py describes the messages.
enum Frame : u64 { kData, kEnd, kFailure };

constexpr int kMostDeaths = 3;

// Guards every fetcher's process and idle connections. Nothing that takes the sockets' own lock
// is done under it, as a fork takes both locks, in an unknown order.
std::mutex& mutex = *new std::mutex;
[[maybe_unused]] const int guards_fetchers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (std::string& each : strings) pointers.push_back(each.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// Starts a program with `input` as its standard input. It gets a session of its own, so that a
/// Ctrl-C in the terminal reaches only the trainer.
pid_t spawn(std::vector<std::string> command, std::vector<std::string> environment, int input) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t blocked;
  sigemptyset(&blocked);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  pid_t id = 0;
  const int error = posix_spawn(&id, command.at(0).c_str(), &actions, &attributes,
                                pointers_to(command).data(), pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category());
  return id;
}

/// Returns the text of the failure, or nothing if the whole answer has come.
std::string receive_answer(const Socket& connection, const Fetcher::Room& room) {
  for (u64 offset = 0;;) {
    u64 header[2];
    connection.receive(header, sizeof header);
    const auto [frame, size] = header;
    if (frame != kData) {
      std::string failure(size, '\0');
      connection.receive(failure.data(), size);
      return failure;
    }
    connection.receive(room(offset, size), size);
    offset += size;
  }
}

}  // namespace

/// A connection carries one question at a time. Closing it withdraws the question.
class Fetcher::Process {
 public:
  explicit Process(const Fetcher& owner) : owner_(owner) {}

  ~Process() {
    if (is_inherited() || id_ == 0 || waitpid(id_, nullptr, WNOHANG) != 0) return;
    kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }

  bool is_inherited() const { return mark_.is_inherited(); }

  std::unique_ptr<Socket> connect() {
    if (const std::lock_guard lock(mutex); !idle_.empty()) {
      std::unique_ptr<Socket> connection = std::move(idle_.back());
      idle_.pop_back();
      return connection;
    }
    if (const std::lock_guard lock(starting_); control_ == nullptr) {
      auto [ours, theirs] = Socket::pair();
      id_ = spawn(owner_.command_, owner_.environment_, theirs->number());
      control_ = std::move(ours);
    }
    auto [ours, theirs] = Socket::pair();
    control_->send(*theirs);
    return std::move(ours);
  }

  void keep(std::unique_ptr<Socket> connection) {
    const std::lock_guard lock(mutex);
    idle_.push_back(std::move(connection));
  }

 private:
  const Fetcher& owner_;
  ProcessMark mark_;
  std::mutex starting_;
  pid_t id_ = 0;
  std::unique_ptr<Socket> control_;  ///< New connections are sent through it.
  std::vector<std::unique_ptr<Socket>> idle_;
};

std::shared_ptr<Fetcher::Process> Fetcher::process_other_than(
    const std::shared_ptr<Process>& dead) {
  std::shared_ptr<Process> replaced;  // Freed after the lock.
  const std::lock_guard lock(mutex);
  if (process_ == nullptr || process_ == dead || process_->is_inherited()) {
    replaced = std::exchange(process_, std::make_shared<Process>(*this));
  }
  return process_;
}

void Fetcher::ask(std::string_view url, std::string_view settings, std::string_view question,
                  Range bytes, const Room& room) {
  const u64 header[]{bytes.begin, bytes.end, settings.size(), question.size()};
  const std::string_view numbers(reinterpret_cast<const char*>(header), sizeof header);
  std::shared_ptr<Process> process;
  for (int deaths = 0; deaths < kMostDeaths; ++deaths) {
    try {
      process = process_other_than(process);
      std::unique_ptr<Socket> connection = process->connect();
      connection->send(message(numbers, settings, question));
      const std::string failure = receive_answer(*connection, room);
      process->keep(std::move(connection));
      if (failure.empty()) return;
      throw ShardError(url, failure);
    } catch (const Socket::Closed&) {
      // The process has died, perhaps by a signal that a scheduler sent to the whole job.
    } catch (const std::system_error& error) {
      throw ShardError(url, "the process that reads URLs can't be started or reached (",
                       error.code().message(), "). Check `ulimit -n` and `ulimit -u`.");
    }
  }
  throw ShardError(url, "the process that reads URLs has died ", kMostDeaths, " times in a row. ",
                   "See what it printed, and check that the machine has memory to spare.");
}

void RemoteFile::read(std::string_view url, Range bytes, std::byte* out) const {
  u64 received = 0;
  store->fetcher->ask(url, store->settings, question, bytes, [&](u64 offset, u64 more) {
    received = offset + more;
    if (received > bytes.size()) throw std::logic_error("the fetcher sent too many bytes");
    return out + offset;
  });
  if (received != bytes.size()) throw std::logic_error("the fetcher sent too few bytes");
}

}  // namespace tokenfeed
