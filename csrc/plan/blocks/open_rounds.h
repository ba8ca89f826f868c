#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "base/fork.h"
#include "corpus/excerpt.h"
#include "plan/blocks/block_order.h"
#include "plan/packed.h"

namespace tokenfeed {

/// A block that a rank has met.
struct Block {
  Range tokens;
  PassOrder passes;
  /// Null if the files can't stall. Unless `is_held`, it serves only to pack the block.
  std::unique_ptr<Excerpt> excerpt = nullptr;
  bool is_held = false;  ///< Whether the block's rows are read from `excerpt`.
  /// Whether this run has counted the excerpt among those that are coming, and those that have
  /// come.
  bool is_expected = false, has_come = false;
  Packed<Piece> packed = {};  ///< For the dense packing: the row of each pass.

  /// The bytes of its excerpt, but at least 64 KiB for each read. So a limit on what is fetched
  /// ahead also limits the reads.
  u64 cost() const { return excerpt ? std::max(excerpt->bytes(), excerpt->num_reads() << 16) : 0; }
};

struct OpenRound {
  Grid grid;
  Rounds rounds;
  std::vector<u32> stretches;                  ///< For each lane.
  std::vector<std::unique_ptr<Block>> blocks;  ///< For each lane; null until it is needed.
  u64 num_held = 0;
};

/// By epoch and round. A row that is read from a block shares its round.
using OpenRounds = std::map<std::pair<u64, u64>, std::shared_ptr<OpenRound>>;

/// Keeps a source's blocks from the end of one run for the next, so that new weights or a nearby
/// seek fetch nothing again. Any thread may use it. It takes no lock, so a forked child can go on.
class Shelf {
 public:
  ~Shelf() { take(); }

  void put(OpenRounds rounds) { delete kept_.exchange(new Kept{std::move(rounds), {}}); }

  /// A forked child gets nothing, as it lacks the threads that were fetching.
  OpenRounds take() {
    const std::unique_ptr<Kept> kept(kept_.exchange(nullptr));
    return kept && !kept->process.is_inherited() ? std::move(kept->rounds) : OpenRounds();
  }

 private:
  struct Kept {
    OpenRounds rounds;
    ProcessMark process;
  };

  std::atomic<Kept*> kept_ = nullptr;
};

/// Each run fetches only so far ahead, but runs under different weights do so for different
/// sources. If together that has grown past `most_bytes`, this frees all but the first round of
/// each shelf.
inline void limit_shelves(const std::vector<Shelf*>& shelves, u64 most_bytes) {
  std::vector<OpenRounds> all;
  u64 ahead = 0;
  for (Shelf* shelf : shelves) {
    const OpenRounds& rounds = all.emplace_back(shelf->take());
    for (const auto& [when, round] : rounds) {
      if (when == rounds.begin()->first) continue;
      for (const auto& block : round->blocks) ahead += block ? block->cost() : 0;
    }
  }
  for (u64 i = 0; i < all.size(); ++i) {
    if (all[i].empty()) continue;
    if (ahead > most_bytes) all[i].erase(std::next(all[i].begin()), all[i].end());
    shelves[i]->put(std::move(all[i]));
  }
}

}  // namespace tokenfeed
