#pragma once

// A stand-in for the fetcher process, so that the sanitizers see the core read URLs. It is this
// same program, run with the argument "fetch". Each question is the path of a file.

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "io/file.h"

namespace tokenfeed {

inline void answer_from_files(int connection) {
  for (u64 asked[4]; recv(connection, asked, sizeof asked, MSG_WAITALL) == sizeof asked;) {
    std::string path(asked[3], '\0'), data(asked[1] - asked[0], '\0');
    recv(connection, path.data(), path.size(), MSG_WAITALL);
    const int file = open(path.c_str(), O_RDONLY);
    const bool is_whole = pread(file, data.data(), data.size(), i64(asked[0])) == std::ssize(data);
    close(file);
    const auto send_frame = [&](u64 kind, std::string_view content) {
      const u64 header[]{kind, content.size()};
      send(connection, header, sizeof header, MSG_NOSIGNAL);
      send(connection, content.data(), content.size(), MSG_NOSIGNAL);
    };
    if (is_whole) send_frame(0, data);
    is_whole ? send_frame(1, "") : send_frame(2, "it has shrunk.");
  }
  close(connection);
}

[[noreturn]] inline void fetch_from_files() {
  while (true) {
    char byte;
    iovec data{&byte, 1};
    alignas(cmsghdr) char space[CMSG_SPACE(sizeof(int))];
    msghdr message{nullptr, 0, &data, 1, space, sizeof space, 0};
    if (recvmsg(0, &message, 0) <= 0) _exit(0);
    const auto* const number = CMSG_DATA(reinterpret_cast<cmsghdr*>(space));
    std::thread(answer_from_files, load<int>(reinterpret_cast<const std::byte*>(number))).detach();
  }
}

/// Makes the core read this file as it does a URL.
inline void make_remote(Bytes& bytes) {
  static const auto store = std::make_shared<Store>(
      Store{std::make_shared<Fetcher>(std::vector<std::string>{"/proc/self/exe", "fetch"},
                                      std::vector<std::string>{}),
            ""});
  bytes.remote = std::make_shared<RemoteFile>(
      RemoteFile{store, bytes.path, std::filesystem::file_size(bytes.path)});
}

}  // namespace tokenfeed
