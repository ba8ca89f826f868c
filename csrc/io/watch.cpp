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
  if (const auto found = identity_of(high); high < end && found && found->inode == inode)
    return high;
  close(high);
  return -1;
}

}  // namespace

Watch::~Watch() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::optional<FileIdentity> Watch::identity(const std::string& path, u64 inode) {
  if (descriptor_ < 0 && ++looks_by_path_ == kOften) descriptor_ = spare_descriptor(path, inode);
  const int descriptor = descriptor_;
  const std::optional<FileIdentity> now =
      descriptor < 0 ? identity_at(path) : identity_of(descriptor);
  return now && now->inode == inode ? now : std::nullopt;
}

}  // namespace tokenfeed
