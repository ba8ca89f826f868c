#pragma once

#include <memory>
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

  bool operator==(const FileIdentity&) const = default;
};

/// The identity of the file at `path`, or nothing if there is no such file.
std::optional<FileIdentity> identity_at(const std::string& path);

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
  bool is_on_network() const;

  /// Reads exactly `size` bytes.
  void read(u64 offset, u64 size, std::byte* out) const;

 private:
  std::string path_;
  int number_;
};

/// An open descriptor of `path`, cached under the address `owner`. The whole process shares the
/// cache, which stays well within the limit on open files. Throws if the file has to be opened and
/// no longer has this `identity`.
std::shared_ptr<const Descriptor> cached_descriptor(const void* owner, const std::string& path,
                                                    const FileIdentity& identity);

/// Closes the descriptor cached for `owner`, if there is one.
void forget_descriptor(const void* owner);

}  // namespace tokenfeed
