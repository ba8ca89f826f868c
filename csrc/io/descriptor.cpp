#include "io/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <mutex>
#include <system_error>
#include <unordered_map>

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

FileIdentity identity_of(const struct stat& status) {
  return {status.st_ino, static_cast<u64>(status.st_size), status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec};
}

/// Keeps the most recently used descriptors open, and lets go of the others.
class DescriptorCache {
 public:
  // The cache is never destroyed, as a worker may still be reading when the process exits.
  static DescriptorCache& instance() {
    static DescriptorCache* const cache = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new DescriptorCache;
    }();
    return *cache;
  }

  std::shared_ptr<const Descriptor> find(const void* owner) {
    const std::lock_guard lock(mutex_);
    const auto found = places_.find(owner);
    if (found == places_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void insert(const void* owner, std::shared_ptr<const Descriptor> descriptor) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const u64 capacity = std::clamp<u64>(limit.rlim_cur / 4, 1, 4096);
    const std::lock_guard lock(mutex_);
    if (places_.contains(owner)) return;
    recent_.emplace_front(owner, std::move(descriptor));
    places_[owner] = recent_.begin();
    for (; recent_.size() > capacity; recent_.pop_back()) places_.erase(recent_.back().first);
  }

  void erase(const void* owner) {
    const std::lock_guard lock(mutex_);
    if (const auto place = places_.extract(owner)) recent_.erase(place.mapped());
  }

 private:
  using List = std::list<std::pair<const void*, std::shared_ptr<const Descriptor>>>;

  std::mutex mutex_;
  List recent_;
  std::unordered_map<const void*, List::iterator> places_;
};

}  // namespace

std::optional<FileIdentity> identity_at(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? std::optional(identity_of(status)) : std::nullopt;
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
  fcntl(number_, F_SETFL, 0);
}

Descriptor::~Descriptor() { close(number_); }

FileIdentity Descriptor::identity() const {
  struct stat status;
  if (fstat(number_, &status) != 0) throw_cannot_open(path_, errno);
  return identity_of(status);
}

bool Descriptor::is_on_network() const {
  static constexpr u32 kNetworkTypes[] = {
      0x6969,      // NFS
      0x517b,      // SMB
      0xff534d42,  // CIFS
      0xfe534d42,  // SMB2
      0x0bd00bd0,  // Lustre
      0x47504653,  // GPFS
      0x00c36400,  // Ceph
      0x19830326,  // BeeGFS
      0x18031977,  // WekaFS
      0xaad7aaea,  // PanFS
      0x5346414f,  // AFS
      0x01021997,  // 9P
      0x65735546,  // FUSE, which is how object stores are mounted
  };
  struct statfs system;
  return fstatfs(number_, &system) == 0 &&
         std::ranges::count(kNetworkTypes, static_cast<u32>(system.f_type)) > 0;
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

std::shared_ptr<const Descriptor> cached_descriptor(const void* owner, const std::string& path,
                                                    const FileIdentity& identity) {
  if (auto cached = DescriptorCache::instance().find(owner)) return cached;
  auto opened = std::make_shared<const Descriptor>(path);
  if (opened->identity() != identity) throw_changed(path);
  DescriptorCache::instance().insert(owner, opened);
  return opened;
}

void forget_descriptor(const void* owner) { DescriptorCache::instance().erase(owner); }

}  // namespace tokenfeed
