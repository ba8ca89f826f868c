#include "stream/lane_rows.h"

#include <deque>
#include <numeric>
#include <utility>

#include "plan/blocks/block_stream.h"
#include "plan/blocks/lane_sort.h"

namespace tokenfeed {
namespace {

// How far blocks are fetched before the planning needs them. The tokens are a rank's own.
constexpr u64 kBytesAhead = 64 << 20;
constexpr u64 kTokensAhead = u64{1} << 28;
constexpr u64 kStepsAheadAtOnce = 64;
// How many blocks of a round a rank may hold: so many for each of its lanes, and so many more.
constexpr u64 kBlocksForLane = 6;
constexpr u64 kSpareBlocks = 40;

using Streams = std::deque<BlockStream>;

/// Goes from one global batch to the next, and tells which row each of its places has.
class Walk {
 public:
  Walk(const std::vector<Source>& sources, const Schedule& schedule, Place place)
      : schedule_(&schedule), place_(std::move(place)), turns_(schedule.counts(place_.rows)) {
    for (const Source& source : sources) {
      offsets_.push_back(static_cast<u32>(Key().with(source.name).bits(0)));
    }
  }

  u64 rows() const { return place_.rows; }

  /// Moves past a global batch of `count` rows. Calls `on_source(source, cursor)` for each source
  /// that has rows in it, with the cursor before the first of them.
  template <class Fn>
  void step(const Streams& streams, u64 count, Fn&& on_source) {
    stripes_.clear();
    sort_.clear();
    const std::vector<u64> before = std::exchange(turns_, turns_after(count));
    place_.rows += count;
    for (u64 source = 0; source < streams.size(); ++source) {
      const u64 first = stripes_.size();
      for (u64 left = turns_[source] - before[source]; left > 0;) {
        const Stripe stripe = streams[source].order().next_stripe(place_.cursors.at(source), left);
        if (stripes_.size() == first) on_source(source, stripe.before);
        stripes_.emplace_back(source, stripe);
        sort_.add(stripe, offsets_[source]);
        left -= stripe.size();
      }
    }
  }

  /// Calls `fn(source, cursor)` for the rows at those places of the last batch, each with the
  /// cursor that has just moved past it.
  template <class Fn>
  void for_each_row(Range places, Fn&& fn) {
    for (const LaneSort::Pick& pick : sort_.at(places)) {
      const auto& [source, stripe] = stripes_[pick.stripe];
      Cursor after = stripe.before;
      after.row += pick.row + 1;
      after.group_row += pick.row + 1;
      fn(source, after);
    }
  }

 private:
  /// `turns_` after `count` more rows. For a few rows, asking about each is quicker than counting.
  std::vector<u64> turns_after(u64 count) const {
    if (4 * count >= turns_.size()) return schedule_->counts(place_.rows + count);
    std::vector<u64> turns = turns_;
    for (u64 row = place_.rows; row < place_.rows + count; ++row)
      ++turns[schedule_->at(row).source];
    return turns;
  }

  const Schedule* schedule_;
  Place place_;
  std::vector<u64> turns_;  ///< For each source, how many of the rows before `place_` are its.
  std::vector<u32> offsets_;
  std::vector<std::pair<u64, Stripe>> stripes_;  ///< Of the last batch, each with its source.
  LaneSort sort_;
};

/// Where files may stall, a second walk, the scout, goes ahead of the one that deals, and starts to
/// fetch each block that it meets. So blocks are fetched many at once, in the order of first use.
class LaneRows final : public RowSource {
 public:
  LaneRows(const std::vector<Source>& sources, const Order& order, Schedule schedule,
           const std::vector<u64>& lanes, Place place, u64 end_row)
      : corpora_(corpora_of(sources)),
        schedule_(std::move(schedule)),
        seq_len_(order.seq_len),
        end_row_(end_row),
        lanes_(order.lanes),
        walk_(sources, schedule_, place) {
    for (u64 i = 0; i < sources.size(); ++i) {
      const auto& [name, corpus, weight, shelf] = sources[i];
      streams_.emplace_back(corpus, order, name, lanes[i], shelf);
      const u64 now = place.cursors.at(i).grid.lanes;
      const u64 later = grid_for(corpus.size(), order, lanes[i]).lanes;
      held_lanes_.push_back(weight > 0 && corpus.may_stall() ? std::max(now, later) : 0);
      lanes_ = std::max(lanes_, now);
      if (held_lanes_.back() > 0 && !scout_) scout_ = walk_;
    }
  }

  std::vector<Corpus> corpora() const override { return corpora_; }

  void expect_little() override {
    is_brief_ = true;
    for (BlockStream& stream : streams_) stream.expect_little();
  }

  void expect_at_most(u64 batches) override { batches_left_ = batches; }

  void expect_boundaries() override {
    for (BlockStream& stream : streams_) stream.expect_boundaries();
  }

  u64 available(u64 wanted) override { return std::min(wanted, end_row_ - walk_.rows()); }

  void deal(u64 count, Range own, Rows& out, Rows* others) override {
    if (scout_ && own.size() > 0 && !std::exchange(has_shared_out_, true)) {
      share_out_blocks(ceil_div(lanes_ * own.size(), count));
    }
    --batches_left_;
    walk_.step(streams_, count,
               [&](u64 source, const Cursor& first) { streams_[source].release_before(first); });
    if (scout_) scout(count, own);
    append(own, out, !is_brief_);
    if (others == nullptr) return;
    append({0, own.begin}, *others, false);
    append({own.end, count}, *others, false);
  }

 private:
  /// In a blend, a rank's place among the lanes shifts from batch to batch, so it meets many more
  /// blocks than `own_lanes`, its share. This bounds those that it holds.
  void share_out_blocks(u64 own_lanes) {
    const u64 blocks = kBlocksForLane * own_lanes + kSpareBlocks;
    const u64 all = std::reduce(held_lanes_.begin(), held_lanes_.end());
    for (u64 i = 0; i < streams_.size(); ++i) {
      streams_[i].hold_at_most(std::max<u64>(blocks * held_lanes_[i] / all, 1));
    }
  }

  void append(Range places, Rows& out, bool is_in_use) {
    const u64 before = out.fetched_bytes();
    walk_.for_each_row(places, [&](u64 source, const Cursor& after) {
      expected_bytes_ += streams_[source].append(after, static_cast<i32>(source), out, is_in_use);
    });
    used_bytes_ += out.fetched_bytes() - before;
  }

  /// Later batches are taken to be dealt as this one is, which holds for all but a short last one.
  void scout(u64 count, Range own) {
    const auto expect_batch = [&](Walk& walk) {
      walk.for_each_row(own, [&](u64 source, const Cursor& after) {
        expected_bytes_ += streams_[source].expect(after, !is_brief_);
      });
    };
    if (scout_->rows() < walk_.rows()) expect_batch(*(scout_ = walk_));
    // The lead grows from nothing, so that the first batch has the network to itself.
    const u64 most_bytes = is_brief_ ? 0 : used_bytes_ + std::min(16 * used_bytes_, kBytesAhead);
    const u64 most_steps = kTokensAhead / (std::max<u64>(own.size(), 1) * seq_len_);
    const u64 end = std::min(end_row_, walk_.rows() + std::min(most_steps, batches_left_) * count);
    for (u64 i = 0;
         i < kStepsAheadAtOnce && expected_bytes_ < most_bytes && scout_->rows() + count <= end;
         ++i) {
      scout_->step(streams_, count, [](u64, const Cursor&) {});
      expect_batch(*scout_);
    }
  }

  std::vector<Corpus> corpora_;
  Schedule schedule_;
  u64 seq_len_;
  u64 end_row_;
  u64 lanes_;
  std::vector<u64> held_lanes_;  ///< Each source's lanes; or 0 if it holds no blocks in memory.
  bool has_shared_out_ = false;
  bool is_brief_ = false;
  u64 batches_left_ = kUnlimited;
  Streams streams_;
  Walk walk_;
  std::optional<Walk> scout_;
  u64 expected_bytes_ = 0;  ///< Of all blocks whose fetching has started.
  u64 used_bytes_ = 0;      ///< Of those that `walk_` has reached.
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
