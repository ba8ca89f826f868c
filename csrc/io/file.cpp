#include "io/file.h"

#include <fcntl.h>

#include <algorithm>

namespace tokenfeed {

File::File(const Descriptor& opened, IoMode mode)
    : path_(opened.path()), identity_(opened.identity()) {
  if (mode == IoMode::kMmap || (mode == IoMode::kAuto && !opened.is_on_network())) {
    mapping_ = Mapping::of(opened, size());
  }
}

File::~File() {
  if (mapping_ == nullptr) forget_descriptor(this);
}

void File::read(Range bytes, std::byte* out) const {
  if (bytes.size() == 0) return;
  if (mapping_ != nullptr) {
    std::memcpy(out, mapping_->data() + bytes.begin, bytes.size());
  } else {
    cached_descriptor(this, path_, identity_)->read(bytes.begin, bytes.size(), out);
  }
}

std::string File::head(u64 limit) const {
  std::string bytes(std::min(limit, size()), '\0');
  read({0, bytes.size()}, reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

void File::will_need(Range bytes) const {
  if (mapping_ != nullptr) {
    mapping_->will_need(bytes);
  } else {
    posix_fadvise(cached_descriptor(this, path_, identity_)->number(),
                  static_cast<off_t>(bytes.begin), static_cast<off_t>(bytes.size()),
                  POSIX_FADV_WILLNEED);
  }
}

}  // namespace tokenfeed
