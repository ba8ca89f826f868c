#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "io/descriptor.h"

namespace tokenfeed {

/// Looks up the identity of a mapped file on a local disk, again and again. Any thread may ask.
///
/// `stat` by path takes three times as long as `fstat`. So a file that is asked about often,
/// together with many others, gets a descriptor if the process can spare one.
class Watch {
 public:
  explicit Watch(u64 inode) : inode_(inode) {}
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  /// The identity of the file that had this path and inode. Nothing if it can't be found any more.
  std::optional<FileIdentity> identity(const std::string& path, bool is_one_of_many);

 private:
  const u64 inode_;
  std::atomic<int> descriptor_ = -1;
  std::atomic<u64> looks_by_path_ = 0;
};

}  // namespace tokenfeed
