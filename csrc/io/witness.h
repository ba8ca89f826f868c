#pragma once

#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

class File;

/// The list of mapped files that were read to make some result, such as a batch. A mapping shows
/// every later write to its file, so the result may be used only after `verify` has found those
/// files unchanged.
class Evidence {
 public:
  void add(const File* file) {
    if (files_.empty() || files_.back() != file) append(file);
  }

  bool empty() const { return files_.empty(); }

  /// Throws if one of the files has changed. A file is not checked again if it has been checked
  /// since this list was completed, so one `stat` serves many batches.
  void verify() const;

 private:
  friend class Witness;

  void append(const File* file);

  std::vector<const File*> files_;
  u64 completed_at_ = 0;
};

/// While this object lives, each mapped file that this thread reads is added to `evidence`.
class Witness {
 public:
  explicit Witness(Evidence& evidence);
  ~Witness();
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;

  static void note(const File* file);

 private:
  Evidence& evidence_;
  Witness* outer_;
  bool has_read_ = false;
};

/// Runs `work`, and then throws if a file that it read has changed.
template <class Fn>
void verified(Fn&& work) {
  Evidence evidence;
  {
    const Witness witness(evidence);
    work();
  }
  evidence.verify();
}

}  // namespace tokenfeed
