#include "stream/lane_rows.h"

#include <deque>
#include <utility>

#include "plan/block_stream.h"
#include "stream/lane_sort.h"

namespace tokenfeed {
namespace {

class LaneRows final : public RowSource {
 public:
  LaneRows(const std::vector<Source>& sources, const Order& order, Schedule schedule,
           const std::vector<u64>& lanes, Place place, u64 end_row)
      : corpora_(corpora_of(sources)),
        schedule_(std::move(schedule)),
        end_row_(end_row),
        place_(std::move(place)),
        turns_(schedule_.counts(place_.rows)) {
    for (u64 i = 0; i < sources.size(); ++i) {
      streams_.emplace_back(sources[i].corpus, order, sources[i].name, lanes[i]);
      offsets_.push_back(static_cast<u32>(Key().with(sources[i].name).bits(0)));
    }
  }

  std::vector<Corpus> corpora() const override { return corpora_; }

  void expect_little() override { is_brief_ = true; }

  u64 available(u64 wanted) override { return std::min(wanted, end_row_ - place_.rows); }

  void deal(u64 count, Range own, Rows& out, Rows* others) override {
    cut_into_stripes(count);
    append(own, out, !is_brief_);
    if (others == nullptr) return;
    append({0, own.begin}, *others, false);
    append({own.end, count}, *others, false);
  }

 private:
  /// Moves past the next `count` rows, and lists them in `stripes_` and `sort_`.
  void cut_into_stripes(u64 count) {
    stripes_.clear();
    sort_.clear();
    const std::vector<u64> before = std::exchange(turns_, turns_after(count));
    place_.rows += count;
    for (u64 source = 0; source < streams_.size(); ++source) {
      const u64 first = stripes_.size();
      for (u64 left = turns_[source] - before[source]; left > 0;) {
        const Stripe stripe = streams_[source].order().next_stripe(place_.cursors.at(source), left);
        if (stripes_.size() == first) streams_[source].release_before(stripe.before);
        stripes_.emplace_back(source, stripe);
        sort_.add(stripe, offsets_[source]);
        left -= stripe.size();
      }
    }
  }

  /// `turns_` after `count` more rows. For a few rows, asking about each is quicker than counting.
  std::vector<u64> turns_after(u64 count) const {
    if (4 * count >= turns_.size()) return schedule_.counts(place_.rows + count);
    std::vector<u64> turns = turns_;
    for (u64 row = place_.rows; row < place_.rows + count; ++row) ++turns[schedule_.at(row).source];
    return turns;
  }

  void append(Range places, Rows& out, bool is_in_use) {
    for (const LaneSort::Pick& pick : sort_.at(places)) {
      const auto& [source, stripe] = stripes_[pick.stripe];
      Cursor after = stripe.before;
      after.row += pick.row + 1;
      after.window_row += pick.row + 1;
      streams_[source].append(after, static_cast<i32>(source), out, is_in_use);
    }
  }

  std::vector<Corpus> corpora_;
  Schedule schedule_;
  u64 end_row_;
  bool is_brief_ = false;
  Place place_;
  std::vector<u64> turns_;  ///< For each source, how many of the rows before `place_` are its.
  std::deque<BlockStream> streams_;
  std::vector<u32> offsets_;
  std::vector<std::pair<u64, Stripe>> stripes_;  ///< Of the current batch, each with its source.
  LaneSort sort_;
};

}  // namespace

// The order of rows depends on this function.
std::vector<u64> lanes_of(const std::vector<Source>& sources, u64 lanes, u64 scale) {
  // A light source keeps its lanes for its epoch, even if its weight is raised, as in annealing.
  constexpr u64 kFewestLanes = 64;
  const auto active = std::ranges::count_if(sources, [](auto& each) { return each.weight > 0; });
  const u64 fewest = std::min(kFewestLanes, lanes / static_cast<u64>(active));
  std::vector<u64> shares;
  for (const Source& source : sources) {
    const auto share = static_cast<u64>((u128{source.weight} * lanes + scale - 1) / scale);
    shares.push_back(std::min(lanes, std::max(std::bit_ceil(share), fewest)));
  }
  return shares;
}

std::shared_ptr<RowSource> lane_rows(const std::vector<Source>& sources, const Order& order,
                                     const Schedule& schedule, const std::vector<u64>& lanes,
                                     Place place, u64 end_row) {
  return std::make_shared<LaneRows>(sources, order, schedule, lanes, std::move(place), end_row);
}

}  // namespace tokenfeed
