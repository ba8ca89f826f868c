#include "io/socket.h"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <system_error>

#include "base/interrupt.h"

namespace tokenfeed {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::set<int> numbers;
};

// It is never destroyed, as a thread may still be reading when the process exits.
OpenSockets& sockets = *new OpenSockets;
[[maybe_unused]] const int guards_sockets =
    pthread_atfork([] { sockets.mutex.lock(); }, [] { sockets.mutex.unlock(); },
                   [] {
                     for (const int number : sockets.numbers) close(number);
                     sockets.numbers.clear();
                     sockets.mutex.unlock();
                   });

constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;

}  // namespace

std::array<std::unique_ptr<Socket>, 2> Socket::pair() {
  const std::lock_guard lock(sockets.mutex);
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  sockets.numbers.insert(ends, ends + 2);
  return {std::unique_ptr<Socket>(new Socket(ends[0])),
          std::unique_ptr<Socket>(new Socket(ends[1]))};
}

Socket::~Socket() {
  if (process_.is_inherited()) return;
  const std::lock_guard lock(sockets.mutex);
  sockets.numbers.erase(number_);
  close(number_);
}

/// Calls `transfer`, a send or a recv, until it has moved some bytes. Returns how many.
template <class Fn>
u64 Socket::when_ready(short event, Fn&& transfer) const {
  while (true) {
    const ssize_t moved = transfer();
    if (moved > 0) return static_cast<u64>(moved);
    if (moved == 0 || (errno != EAGAIN && errno != EINTR)) throw Closed();
    pollfd waiting{number_, event, 0};
    poll(&waiting, 1, static_cast<int>(kPollInterval.count()));
    check_interrupt();
  }
}

void Socket::send(std::string_view bytes) const {
  while (!bytes.empty()) {
    bytes.remove_prefix(
        when_ready(POLLOUT, [&] { return ::send(number_, bytes.data(), bytes.size(), kFlags); }));
  }
}

void Socket::send(const Socket& other) const {
  char byte = 0;  // A descriptor can only be sent along with some data.
  iovec data{&byte, 1};
  alignas(cmsghdr) char space[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = space;
  message.msg_controllen = sizeof space;
  cmsghdr* const header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &other.number_, sizeof(int));
  when_ready(POLLOUT, [&] { return sendmsg(number_, &message, kFlags); });
}

void Socket::receive(void* out, u64 size) const {
  for (u64 done = 0; done < size;) {
    done += when_ready(
        POLLIN, [&] { return recv(number_, static_cast<char*>(out) + done, size - done, kFlags); });
  }
}

}  // namespace tokenfeed
