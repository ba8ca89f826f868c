#pragma once

#include <atomic>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

class File;

/// The list of mapped files that were read to make some result, such as an excerpt. A mapping shows
/// every later write to its file, so the result may be used only after `verify` has found those
/// files unchanged.
class Evidence {
 public:
  void add(const File* file);

  /// Throws if one of the files has changed.
  void verify() const;

 private:
  static inline std::atomic<u64> last_number_ = 0;

  const u64 number_ = ++last_number_;
  std::vector<const File*> files_;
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
