#pragma once

#include <memory>
#include <vector>

#include "base/job.h"
#include "corpus/corpus.h"
#include "formats/excerpt.h"

namespace tokenfeed {

/// Parts of a corpus on their way into memory, so that their rows need no further reads. They are
/// fetched in the background, all at once, from when this object is made until it is destroyed.
///
/// Parts that lie close together are merged into one read. A part of a file that can't stall is not
/// copied; the kernel is told that it will be needed.
class Excerpt {
 public:
  Excerpt(const Corpus& corpus, std::vector<Range> tokens, Reads reads);

  /// The bytes of its tokens, but at least 64 KiB for each read. So a limit on the bytes that are
  /// fetched ahead also limits the reads.
  u64 bytes() const { return bytes_; }

  /// Waits for the copies. The result is the same corpus, but reads those parts from memory; it is
  /// null if nothing was copied. Call it once.
  std::shared_ptr<const Corpus> take();

 private:
  struct Part {
    u64 end;  ///< In the corpus.
    std::shared_ptr<Shard> copy;
    Job job;
  };

  void fetch(Range tokens, Reads reads);

  Corpus corpus_;
  std::vector<Part> parts_;
  u64 bytes_ = 0;
};

}  // namespace tokenfeed
