#include "io/witness.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "io/fault_guard.h"
#include "io/file.h"

namespace tokenfeed {
namespace {

thread_local Witness* current = nullptr;
// A counter that serves as a clock. It tells whether a file was checked before or after some
// `Evidence` was completed.
std::atomic<u64> ticks = 0;

}  // namespace

void Evidence::append(const File* file) {
  // A short list is searched for `file`. A long one drops its duplicates only when it is full.
  constexpr u64 kFew = 8;
  if (files_.size() <= kFew && std::ranges::count(files_, file) > 0) return;
  if (files_.size() == files_.capacity()) {
    std::ranges::sort(files_);
    files_.erase(std::unique(files_.begin(), files_.end()), files_.end());
    files_.reserve(std::max(2 * files_.size(), kFew));
  }
  files_.push_back(file);
}

void Evidence::verify() const {
  for (const File* file : files_) {
    if (file->verified_at_ > completed_at_) continue;
    const u64 now = ++ticks;
    file->require_unchanged();
    file->verified_at_ = now;
  }
}

Witness::Witness(Evidence& evidence) : evidence_(evidence), outer_(std::exchange(current, this)) {}

Witness::~Witness() {
  current = outer_;
  evidence_.completed_at_ = ++ticks;
}

void Witness::note(const File* file) {
  Witness* const witness = current;
  if (witness == nullptr || !std::exchange(witness->has_read_, true)) keep_guard_installed();
  if (witness != nullptr) witness->evidence_.add(file);
}

}  // namespace tokenfeed
