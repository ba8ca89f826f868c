#pragma once

#include <optional>
#include <string>

#include "base/numbers.h"

namespace tokenfeed {

/// What tells one version of a file from another.
struct FileIdentity {
  u64 inode = 0;
  u64 size = 0;
  i64 modified_seconds = 0;
  i64 modified_nanoseconds = 0;

  /// Whether the size and the modification time agree. The inode numbers need not: a FUSE mount may
  /// renumber its files, and a file may be replaced by a copy.
  bool matches(const FileIdentity& other) const {
    return size == other.size && modified_seconds == other.modified_seconds &&
           modified_nanoseconds == other.modified_nanoseconds;
  }
};

/// The identity of the file at `path`, or nothing if there is no such file.
std::optional<FileIdentity> identity_at(const std::string& path);
/// The same for an open file.
std::optional<FileIdentity> identity_of(int descriptor);

[[noreturn]] void throw_changed(const std::string& path);

/// A regular file, open for reading.
class Descriptor {
 public:
  explicit Descriptor(const std::string& path);
  ~Descriptor();
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  const std::string& path() const { return path_; }
  int number() const { return number_; }
  FileIdentity identity() const;
  const FileIdentity& identity_at_open() const { return identity_at_open_; }
  /// Whether the file system is known to be on this machine's own disks, or in its memory.
  bool is_local() const;

  /// Reads exactly `size` bytes.
  void read(u64 offset, u64 size, std::byte* out) const;

 private:
  std::string path_;
  int number_;
  FileIdentity identity_at_open_;
};

}  // namespace tokenfeed
