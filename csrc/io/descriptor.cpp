#include "io/descriptor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace tokenfeed {
namespace {

std::string describe(int error) { return std::generic_category().message(error); }

[[noreturn]] void throw_cannot_open(const std::string& path, int error) {
  struct stat link;
  if (error == ENOENT && lstat(path.c_str(), &link) == 0) {
    throw ShardError(path, "this link points to nothing. Restore its target, or remove the link.");
  }
  throw ShardError(path, "cannot be opened (", describe(error), "). ",
                   error == EMFILE ? "Raise the limit with `ulimit -n`."
                                   : "Check that it exists and that you may read it.");
}

FileIdentity identity_in(const struct stat& status) {
  return {status.st_ino, static_cast<u64>(status.st_size), status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec};
}

}  // namespace

std::optional<FileIdentity> identity_at(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? std::optional(identity_in(status)) : std::nullopt;
}

std::optional<FileIdentity> identity_of(int descriptor) {
  struct stat status;
  return fstat(descriptor, &status) == 0 ? std::optional(identity_in(status)) : std::nullopt;
}

void throw_changed(const std::string& path) {
  throw ShardError(path, "the file was replaced or changed after it was opened: its size or ",
                   "modification time differs. Restore it, and open the corpus again.");
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
Descriptor::Descriptor(const std::string& path)
    : path_(path), number_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (number_ < 0) throw_cannot_open(path, errno);
  struct stat status;
  if (fstat(number_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(number_);
    throw ShardError(path, "this is not a regular file. Shards are read at random places, so ",
                     "save the tokens to a file first.");
  }
  identity_at_open_ = identity_in(status);
  fcntl(number_, F_SETFL, 0);
}

Descriptor::~Descriptor() { close(number_); }

FileIdentity Descriptor::identity() const {
  const std::optional<FileIdentity> found = identity_of(number_);
  if (!found) throw_cannot_open(path_, errno);
  return *found;
}

// The local file systems are listed, and not the shared ones, because new shared ones keep coming
// and pread is the safe choice for any of them.
bool Descriptor::is_local() const {
  static constexpr u32 kLocalTypes[] = {
      0xef53,      // ext2, ext3 and ext4
      0x58465342,  // XFS
      0x9123683e,  // Btrfs
      0x2fc12fc1,  // ZFS
      0xf2f52010,  // F2FS
      0xca451a4e,  // bcachefs
      0x3153464a,  // JFS
      0x4d44,      // FAT
      0x2011bab0,  // exFAT
      0x7366746e,  // NTFS
      0x01021994,  // tmpfs
      0x858458f6,  // ramfs
      0x958458f6,  // hugetlbfs
      0x794c7630,  // overlayfs
      0x73717368,  // SquashFS
      0xe0f5e1e2,  // EROFS
  };
  struct statfs system;
  return fstatfs(number_, &system) == 0 &&
         std::ranges::count(kLocalTypes, static_cast<u32>(system.f_type)) > 0;
}

void Descriptor::read(u64 offset, u64 size, std::byte* out) const {
  for (u64 done = 0; done < size;) {
    const ssize_t got = pread(number_, out + done, size - done, static_cast<off_t>(offset + done));
    if (got > 0) {
      done += static_cast<u64>(got);
    } else if (got == 0) {
      throw ShardError(path_, "the file ends before byte ", offset + size, ", so it has shrunk ",
                       "since it was opened. Restore it, and open the corpus again.");
    } else if (errno != EINTR) {
      throw ShardError(path_, "reading at byte ", offset + done, " failed (", describe(errno),
                       "). Check the disk or the mount.");
    }
  }
}

}  // namespace tokenfeed
