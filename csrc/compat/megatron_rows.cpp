#include "compat/megatron_rows.h"

#include <limits>

#include "base/error.h"
#include "base/interrupt.h"

namespace tokenfeed {
namespace {

/// Each row comes from the source that is furthest behind its share. That depends on all earlier
/// rows, so the turns are replayed from the start as far as rows are needed. No list of them is
/// stored.
class MegatronRows final : public RowSequence {
 public:
  MegatronRows(MegatronBlend blend, u64 first, bool end_with_target)
      : blend_(std::move(blend)),
        end_with_target_(end_with_target),
        row_(first),
        counts_(blend_.sources.size()) {}

  std::vector<Corpus> corpora() const override {
    std::vector<Corpus> all;
    for (const auto& source : blend_.sources) all.push_back(source->corpus());
    return all;
  }

  u64 available(u64 wanted) override { return std::min(wanted, blend_.size - row_); }
  void skip(u64 count) override { row_ += count; }

  void take(u64 count, Rows& out) override {
    for (; count > 0; --count, ++row_) {
      std::pair<u64, u64> turn{0, row_};
      while (counts_.size() > 1 && turns_ <= row_) turn = next_turn();
      const MegatronOrder& source = *blend_.sources[turn.first];
      if (source.size() == 0) {
        throw ConfigError(source.corpus().shards().front().file->path(), ": the blend asks this ",
                          "source for a sample, but its weight is too small for it to have any. ",
                          "Raise its weight, or leave it out.");
      }
      out.add_row({.source = static_cast<i32>(turn.first)});
      // A small blend can ask a source for more samples than it has. Megatron fails there; here the
      // source starts again.
      source.append(turn.second % source.size(), out);
      if (end_with_target_) out.end_with_target();
    }
  }

 private:
  /// The source whose turn is next, and how many turns it has had before.
  std::pair<u64, u64> next_turn() {
    if (turns_ % 4096 == 0) check_interrupt();
    const auto time = static_cast<double>(std::max<u64>(turns_++, 1));
    u64 chosen = 0;
    double largest = -std::numeric_limits<double>::infinity();
    for (u64 i = 0; i < counts_.size(); ++i) {
      const double lag = blend_.weights[i] * time - counts_[i];
      chosen = lag > largest ? i : chosen;
      largest = std::max(largest, lag);
    }
    const auto item = static_cast<u64>(counts_[chosen]++);
    if (blend_.exhaustive && item + 1 == blend_.sources[chosen]->size()) {
      counts_[chosen] = std::numeric_limits<double>::infinity();
    }
    return {chosen, item};
  }

  MegatronBlend blend_;
  bool end_with_target_;
  u64 row_;
  u64 turns_ = 0;
  std::vector<double> counts_;
};

}  // namespace

std::shared_ptr<RowSource> megatron_rows(MegatronBlend blend, u64 first, bool end_with_target) {
  return std::make_shared<MegatronRows>(std::move(blend), first, end_with_target);
}

}  // namespace tokenfeed
