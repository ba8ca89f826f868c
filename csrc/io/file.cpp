#include "io/file.h"

#include <fcntl.h>

#include <algorithm>

#include "base/error.h"

namespace tokenfeed {

std::unique_ptr<const File> File::open(const Bytes& bytes, IoMode mode) {
  if (bytes.memory != nullptr) return std::make_unique<const File>(bytes.path, bytes.memory);
  return std::make_unique<const File>(Descriptor(bytes.path), mode);
}

File::File(const Descriptor& opened, IoMode mode)
    : path_(opened.path()), identity_(opened.identity()) {
  if (mode == IoMode::kMmap || (mode == IoMode::kAuto && !opened.is_on_network())) {
    mapping_ = Mapping::of(opened, size());
  }
  if (mapping_ != nullptr) data_ = mapping_->data();
}

File::File(std::string name, std::shared_ptr<const Memory> memory)
    : path_(std::move(name)),
      identity_{.size = memory->size()},
      memory_(std::move(memory)),
      data_(memory_->data()) {}

File::~File() {
  if (data_ == nullptr) forget_descriptor(this);
}

void File::read(Range bytes, std::byte* out) const {
  if (bytes.size() == 0) return;
  if (data_ != nullptr) {
    Scratch unused;
    visit(bytes, unused, [&](const std::byte* found) { std::memcpy(out, found, bytes.size()); });
  } else {
    const auto descriptor = cached_descriptor(this, path_, identity_);
    descriptor->read(bytes.begin, bytes.size(), out);
    if (descriptor->identity() != identity_) throw_changed(path_);
  }
}

void File::require_unchanged() const {
  // A file that was deleted, or replaced by a rename, is no error: the mapping still holds the
  // original. Only a change to the same inode shows through.
  const std::optional<FileIdentity> now = identity_at(path_);
  if (now && now->inode == identity_.inode && *now != identity_) throw_changed(path_);
  if (mapping_->has_faulted()) {
    throw ShardError(path_, "reading it failed, as it has shrunk or the disk can't deliver it. ",
                     "Restore it, and open the corpus again.");
  }
}

std::string File::head(u64 limit) const {
  std::string bytes(std::min(limit, size()), '\0');
  read({0, bytes.size()}, reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

void File::will_need(Range bytes) const try {
  if (mapping_ != nullptr) {
    mapping_->will_need(bytes);
  } else if (memory_ == nullptr) {
    posix_fadvise(cached_descriptor(this, path_, identity_)->number(),
                  static_cast<off_t>(bytes.begin), static_cast<off_t>(bytes.size()),
                  POSIX_FADV_WILLNEED);
  }
} catch (const ShardError&) {
  // This was only a hint. If the file still can't be opened when it is read, `read` throws.
}

}  // namespace tokenfeed
