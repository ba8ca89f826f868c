#include "io/watch.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

namespace tokenfeed {
namespace {

constexpr u64 kOften = 8;
// The descriptors below this number are left to the program, as `select` can use no others.
constexpr int kLowest = 1024;

std::optional<FileIdentity> if_inode(const std::optional<FileIdentity>& found, u64 inode) {
  return found && found->inode == inode ? found : std::nullopt;
}

/// A descriptor that serves only for `fstat`, or -1.
int spare_descriptor(const std::string& path, u64 inode) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur <= kLowest) return -1;
  const int end = kLowest + static_cast<int>(std::min<u64>((limit.rlim_cur - kLowest) / 4, 4096));
  const int low = open(path.c_str(), O_PATH | O_CLOEXEC);
  if (low < 0) return -1;
  const int high = fcntl(low, F_DUPFD_CLOEXEC, kLowest);
  close(low);
  if (high < 0) return -1;
  if (high < end && if_inode(identity_of(high), inode)) return high;
  close(high);
  return -1;
}

}  // namespace

// A program may close descriptors that it doesn't own, as daemons do, and then reuse the numbers.
// So the descriptor is trusted only while it shows the file's inode.
Watch::~Watch() {
  if (descriptor_ >= 0 && if_inode(identity_of(descriptor_), inode_)) close(descriptor_);
}

std::optional<FileIdentity> Watch::identity(const std::string& path, bool is_one_of_many) {
  if (is_one_of_many && descriptor_ < 0 && ++looks_by_path_ == kOften) {
    descriptor_ = spare_descriptor(path, inode_);
  }
  if (const int descriptor = descriptor_; descriptor >= 0) {
    if (const auto now = if_inode(identity_of(descriptor), inode_)) return now;
  }
  return if_inode(identity_at(path), inode_);
}

}  // namespace tokenfeed
