#pragma once

#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

class File;

/// The mapped files that some result was read from. A mapping shows every later write to its file,
/// so the result may be used only once they are seen to be unchanged.
class Evidence {
 public:
  void add(const File* file) {
    if (files_.empty() || files_.back() != file) append(file);
  }

  /// Throws if one has changed. One look at a file serves all evidence that was complete by then.
  void verify() const;

 private:
  friend class Witness;

  void append(const File* file);

  std::vector<const File*> files_;
  u64 completed_at_ = 0;
};

/// While it lives, it adds the files that this thread reads to `evidence`.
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
