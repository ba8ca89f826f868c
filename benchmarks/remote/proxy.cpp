// A loopback HTTP proxy that delays each request, as a distant object store would.
//
//   proxy SERVER_PORT DELAY_MS
//
// It prints its own port. For each line of its input it then prints the number of requests and the
// bytes of replies so far, and it ends when its input does. Requests must have no body.

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>

namespace {

std::atomic<std::uint64_t> requests, reply_bytes;

int checked(int result, const char* call) {
  if (result >= 0) return result;
  std::perror(call);
  std::_Exit(1);
}

sockaddr_in loopback(int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(port);
  return address;
}

// Otherwise the kernel may hold back the end of a reply for 40 ms, and so add a delay of its own.
void send_at_once(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

void forward_requests(int client, int server, std::chrono::milliseconds delay) {
  std::string pending;
  char buffer[4096];
  for (ssize_t size; (size = read(client, buffer, sizeof buffer)) > 0;) {
    pending.append(buffer, size);
    for (std::size_t blank_line; (blank_line = pending.find("\r\n\r\n")) != std::string::npos;) {
      const std::size_t length = blank_line + 4;
      ++requests;
      std::this_thread::sleep_for(delay);
      if (write(server, pending.data(), length) != static_cast<ssize_t>(length)) return;
      pending.erase(0, length);
    }
  }
}

// splice() moves the bytes through a pipe without copying them, which leaves the CPU to the
// loaders.
void forward_replies(int server, int client) {
  constexpr int kPipeBytes = 1 << 18;
  int ends[2];
  checked(pipe(ends), "pipe");
  fcntl(ends[0], F_SETPIPE_SZ, kPipeBytes);
  ssize_t held = 0;
  while (held == 0 && (held = splice(server, nullptr, ends[1], nullptr, kPipeBytes, 0)) > 0) {
    reply_bytes += held;
    for (ssize_t sent; held && (sent = splice(ends[0], nullptr, client, nullptr, held, 0)) > 0;) {
      held -= sent;
    }
  }
  close(ends[0]);
  close(ends[1]);
}

void serve(int client, int server_port, std::chrono::milliseconds delay) {
  const int server = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  const sockaddr_in address = loopback(server_port);
  checked(connect(server, reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
  send_at_once(client);
  send_at_once(server);
  // When either direction ends, it shuts down the socket on which the other one waits.
  std::thread replies([=] {
    forward_replies(server, client);
    shutdown(client, SHUT_RDWR);
  });
  forward_requests(client, server, delay);
  shutdown(server, SHUT_RDWR);
  replies.join();
  close(client);
  close(server);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: proxy SERVER_PORT DELAY_MS\n";
    return 2;
  }
  const int server_port = std::stoi(argv[1]);
  const std::chrono::milliseconds delay(std::stoi(argv[2]));
  std::signal(SIGPIPE, SIG_IGN);

  const int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  checked(bind(listener, reinterpret_cast<sockaddr*>(&address), size), "bind");
  checked(listen(listener, SOMAXCONN), "listen");
  checked(getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  std::cout << ntohs(address.sin_port) << std::endl;

  std::thread([=] {
    while (true) {
      const int client = checked(accept(listener, nullptr, nullptr), "accept");
      std::thread(serve, client, server_port, delay).detach();
    }
  }).detach();
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << requests << ' ' << reply_bytes << std::endl;
  }
  std::_Exit(0);
}
