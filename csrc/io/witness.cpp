#include "io/witness.h"

#include <algorithm>
#include <utility>

#include "io/fault_guard.h"
#include "io/file.h"

namespace tokenfeed {
namespace {

constexpr u64 kManyFiles = 16;

thread_local Witness* current = nullptr;

}  // namespace

// A file remembers the list that it was last added to. If threads take turns with a file, it is
// added again, so a list that has filled up drops its duplicates.
void Evidence::add(const File* file) {
  if (file->last_listed_in_.load(std::memory_order_relaxed) == number_) return;
  file->last_listed_in_.store(number_, std::memory_order_relaxed);
  if (files_.size() == kMaxMappings * 2) {
    std::ranges::sort(files_);
    files_.erase(std::unique(files_.begin(), files_.end()), files_.end());
  }
  files_.push_back(file);
}

void Evidence::verify() const {
  for (const File* file : files_) file->require_unchanged(files_.size() >= kManyFiles);
}

Witness::Witness(Evidence& evidence) : evidence_(evidence), outer_(std::exchange(current, this)) {}

Witness::~Witness() { current = outer_; }

void Witness::note(const File* file) {
  Witness* const witness = current;
  if (witness == nullptr || !std::exchange(witness->has_read_, true)) keep_guard_installed();
  if (witness != nullptr) witness->evidence_.add(file);
}

}  // namespace tokenfeed
