#pragma once

#include <memory>
#include <vector>

#include "base/job.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// Parts of corpora, copied into memory in their stored type, so that their rows need no file any
/// more. Each file is checked once, after it has been read.
///
///     Excerpt excerpt(reads);
///     const u32 group = excerpt.add_group(corpus);
///     excerpt.add(group, {100, 200});
///     excerpt.wait();
///     excerpt.corpus(group).read({150, 160}, out);
///
/// The parts of one **group** are sorted, and those that lie close together share a read. If a file
/// fails, its error is thrown where one of its parts is used.
class Excerpt {
 public:
  explicit Excerpt(Reads reads);
  Excerpt(const Excerpt&) = delete;

  u32 add_group(const Corpus& corpus);
  /// The token after `tokens` is included, as it is the target of their last.
  void add(u32 group, Range tokens);

  /// Starts to read in the background, which goes on until this object is destroyed.
  void start();
  /// Reads all that is not being read yet, and waits for the rest.
  void wait();

  /// The group's corpus, but it reads only from this excerpt. It may be read after `wait`.
  const Corpus& corpus(u32 group) const;
  Reads reads() const;
  /// Whether some part could not be read, as far as is known yet.
  bool has_failed() const;

  /// About how much memory it takes. Until the reading starts, that is an upper bound.
  u64 bytes() const { return bytes_; }
  /// Once the reading has started: how many reads it takes of each kind of file.
  u64 num_reads() const;
  /// About how many tokens an excerpt of so many consecutive ones holds, at most.
  static u64 tokens_held(const Corpus& corpus, u64 tokens);

 private:
  struct Shared;

  struct Part {
    u32 group;
    Range tokens;  ///< In the corpus's base.
  };

  void list_copies();
  void list_copies_of(const Corpus& corpus, std::span<Part> parts);

  std::shared_ptr<Shared> shared_;
  std::vector<Part> parts_;  ///< Until the reading starts.
  std::vector<Job> jobs_;
  u64 bytes_ = 0;
};

}  // namespace tokenfeed
