#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "io/descriptor.h"
#include "io/fetcher.h"
#include "io/mapping.h"
#include "io/memory.h"
#include "io/watch.h"
#include "io/witness.h"

namespace tokenfeed {

enum class IoMode { kAuto, kMmap, kPread };
inline constexpr std::string_view kIoModes[]{"auto", "mmap", "pread"};

/// Reusable memory for a copy of bytes that can't be read straight from a mapping. Each thread has
/// its own.
class Scratch {
 public:
  std::byte* reserve(u64 size) {
    if (bytes_.size() < size) bytes_.resize(size);
    return bytes_.data();
  }

 private:
  std::vector<std::byte> bytes_;
};

/// Where some bytes are: in the file `path`, from `offset` on. If `memory` or `remote` is set, they
/// are there instead, and `path` is only the name that errors give them.
struct Bytes {
  std::string path;
  u64 offset = 0;
  std::shared_ptr<const Memory> memory = nullptr;
  std::shared_ptr<const RemoteFile> remote = nullptr;
};

/// A file that any thread may read, through a mapping, with pread or from a URL. It needs no
/// descriptor of its own, so a corpus may have more files than the process may open.
class File {
 public:
  static std::unique_ptr<const File> open(const Bytes& bytes, IoMode mode);

  File(const Descriptor& opened, IoMode mode);
  File(std::string name, std::shared_ptr<const Memory> memory);
  File(std::string url, std::shared_ptr<const RemoteFile> remote);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& path() const { return path_; }
  u64 size() const { return identity_.size; }

  /// Whether the bytes are in memory or on this machine's own disks.
  bool is_local() const { return is_local_; }

  /// Whether a thread that must stay responsive should leave the reading to another. It is false
  /// only for memory, and for a mapped file on a local disk.
  bool may_stall() const { return data_ == nullptr || !is_local_; }

  /// Whether each read goes to another machine, and takes so long that many should be made at once.
  bool is_distant() const { return data_ == nullptr && !is_local_; }
  bool is_remote() const { return remote_ != nullptr; }

  struct Counts {
    u64 stalling = 0;
    u64 distant = 0;
  };
  /// How many such files this thread has opened so far.
  static Counts opened();

  /// Calls `fn(const std::byte*)` with the bytes, in place if the file is mapped.
  template <class Fn>
  void visit(Range bytes, Scratch& scratch, Fn&& fn) const {
    if (data_ != nullptr) {
      fn(in_place() + bytes.begin);
      if (mapping_ != nullptr && mapping_->has_faulted()) require_unchanged();
    } else {
      std::byte* copy = scratch.reserve(bytes.size());
      read(bytes, copy);
      fn(static_cast<const std::byte*>(copy));
    }
  }

  struct Read {
    Range bytes;
    std::byte* out;
  };

  /// With pread, one check that the file is unchanged covers them all.
  void read(std::span<const Read> reads) const;
  void read(Range bytes, std::byte* out) const {
    if (const Read only{bytes, out}; bytes.size() > 0) read({&only, 1});
  }

  template <class T>
  T at(u64 offset) const {
    T value;
    read({offset, offset + sizeof value}, reinterpret_cast<std::byte*>(&value));
    return value;
  }

  std::string copy_of(Range bytes) const;
  /// The first `limit` bytes, or all of a shorter file.
  std::string head(u64 limit) const { return copy_of({0, std::min(limit, size())}); }

  /// The address of the file's bytes, or null if they must be copied. A failed read of a mapping
  /// shows zeros, and is reported later, by `Evidence::verify`.
  const std::byte* in_place() const {
    if (mapping_ != nullptr) Witness::note(this);
    return data_;
  }

  /// Asks the kernel to start reading these bytes.
  void will_need(Range bytes) const;

 private:
  friend class Evidence;

  /// Throws if the file has changed since it was opened, or a read of it has failed. Only for a
  /// mapped file.
  void require_unchanged(bool is_one_of_many = false) const;

  /// Opens the file again if need be, and then throws unless it is still the same.
  std::shared_ptr<const Descriptor> descriptor() const;

  std::string path_;
  FileIdentity identity_;
  bool is_local_ = true;
  u64 head_hash_ = 0;  ///< Of the first 4 KiB. Only for a file that is read with pread.
  std::unique_ptr<Mapping> mapping_;
  std::shared_ptr<const Memory> memory_;
  std::shared_ptr<const RemoteFile> remote_;
  /// Points into `mapping_` or `memory_`, or is null.
  const std::byte* data_ = nullptr;
  mutable std::atomic<u64> last_listed_in_ = 0;  ///< The number of an `Evidence`.
  mutable Watch watch_{identity_.inode};
};

/// A value at `offset` of a header.
template <class T>
T field_at(std::string_view header, u64 offset) {
  return load<T>(reinterpret_cast<const std::byte*>(header.data()) + offset);
}

}  // namespace tokenfeed
