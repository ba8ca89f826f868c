#include "io/file.h"

#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "io/descriptor_cache.h"

namespace tokenfeed {
namespace {

thread_local File::Counts opened_by_thread;

u64 hash_of_head(const Descriptor& file, u64 size) {
  char head[4096];
  size = std::min<u64>(size, sizeof head);
  file.read(0, size, reinterpret_cast<std::byte*>(head));
  return std::hash<std::string_view>()({head, size});
}

}  // namespace

std::unique_ptr<const File> File::open(const Bytes& bytes, IoMode mode) {
  if (bytes.memory != nullptr) return std::make_unique<const File>(bytes.path, bytes.memory);
  if (bytes.remote != nullptr) return std::make_unique<const File>(bytes.path, bytes.remote);
  return std::make_unique<const File>(Descriptor(bytes.path), mode);
}

File::File(const Descriptor& opened, IoMode mode)
    : path_(opened.path()), identity_(opened.identity_at_open()), is_local_(opened.is_local()) {
  if (mode == IoMode::kMmap || (mode == IoMode::kAuto && is_local_)) {
    mapping_ = Mapping::of(opened, size());
  }
  if (mapping_ != nullptr) {
    data_ = mapping_->data();
  } else {
    head_hash_ = hash_of_head(opened, size());
  }
  opened_by_thread.stalling += may_stall();
  opened_by_thread.distant += is_distant();
}

File::File(std::string url, std::shared_ptr<const RemoteFile> remote)
    : path_(std::move(url)),
      identity_{.size = remote->size},
      is_local_(false),
      remote_(std::move(remote)) {
  ++opened_by_thread.stalling;
  ++opened_by_thread.distant;
}

File::Counts File::opened() { return opened_by_thread; }

File::File(std::string name, std::shared_ptr<const Memory> memory)
    : path_(std::move(name)),
      identity_{.size = memory->size()},
      memory_(std::move(memory)),
      data_(memory_->data()) {}

File::~File() {
  if (data_ == nullptr) forget_descriptor(this);
}

void File::read(std::span<const Read> reads) const {
  if (reads.empty()) return;
  if (data_ != nullptr) {
    Scratch unused;
    for (const Read& each : reads) {
      visit(each.bytes, unused,
            [&](const std::byte* found) { std::memcpy(each.out, found, each.bytes.size()); });
    }
    return;
  }
  if (is_remote()) {
    for (const auto& [bytes, out] : reads) remote_->read(path_, bytes, out);
    return;
  }
  const auto read_from = [&](const Descriptor& opened) {
    for (const auto& [bytes, out] : reads) opened.read(bytes.begin, bytes.size(), out);
    if (!opened.identity().matches(identity_)) throw_changed(path_);
  };
  try {
    read_from(*descriptor());
  } catch (const ShardError&) {
    // The fault may be the descriptor's alone. One goes stale when its mount is restarted, or when
    // another machine replaces the file by a copy.
    forget_descriptor(this);
    read_from(*descriptor());
  }
}

std::shared_ptr<const Descriptor> File::descriptor() const {
  if (auto cached = cached_descriptor(this)) return cached;
  auto opened = std::make_shared<const Descriptor>(path_);
  const FileIdentity now = opened->identity_at_open();
  if (!now.matches(identity_)) throw_changed(path_);
  // Shards often have equal sizes, and an archive or an object store can give them equal times.
  // A local disk may give a new file the inode of one that was removed.
  if ((is_local_ || now.inode != identity_.inode) && hash_of_head(*opened, size()) != head_hash_) {
    throw ShardError(path_, "the file was replaced after it was opened, by one that starts with ",
                     "other bytes. Restore it, and open the corpus again.");
  }
  cache_descriptor(this, opened);
  return opened;
}

void File::require_unchanged(bool is_one_of_many) const {
  // A file that was deleted, or replaced by a rename, is no error: the mapping still holds the
  // original. Only a change to the same inode shows through.
  // On a shared file system, though, the inode's number may change by itself.
  const auto now = is_local_ ? watch_.identity(path_, is_one_of_many) : identity_at(path_);
  if (now && !now->matches(identity_)) throw_changed(path_);
  if (mapping_->has_faulted()) {
    throw ShardError(path_, "reading it failed, as it has shrunk or the disk can't deliver it. ",
                     "Restore it, and open the corpus again.");
  }
}

std::string File::copy_of(Range bytes) const {
  std::string copy(bytes.size(), '\0');
  read(bytes, reinterpret_cast<std::byte*>(copy.data()));
  return copy;
}

void File::will_need(Range bytes) const try {
  if (mapping_ != nullptr) {
    mapping_->will_need(bytes);
  } else if (memory_ == nullptr && !is_remote()) {
    posix_fadvise(descriptor()->number(), static_cast<off_t>(bytes.begin),
                  static_cast<off_t>(bytes.size()), POSIX_FADV_WILLNEED);
  }
} catch (const ShardError&) {
  // This was only a hint. If the file still can't be opened when it is read, `read` throws.
}

}  // namespace tokenfeed
