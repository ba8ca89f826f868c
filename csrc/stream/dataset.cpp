#include "stream/dataset.h"

#include "base/error.h"
#include "plan/blocks/block_stream.h"
#include "plan/windows/window.h"
#include "stream/lane_rows.h"

namespace tokenfeed {
namespace {

/// How many planned pieces the sources of a blend may hold in all. They take up to 160 MiB, and the
/// lists of where their rows start come on top.
constexpr u64 kBlendPieces = u64{1} << 23;
constexpr u64 kFewestPieces = 256;
constexpr u64 kMostShelvedAhead = 112 << 20;  ///< A little more than one run fetches ahead.

Schedule schedule_of(const std::vector<Source>& sources, const Order& order) {
  std::vector<Schedule::Share> shares;
  for (const Source& source : sources) shares.push_back({source.name, source.weight});
  return Schedule(shares, order, false);
}

}  // namespace

class Dataset::EpochRows final : public RowSequence {
 public:
  EpochRows(std::shared_ptr<const Dataset> dataset, const Cursor& cursor)
      : dataset_(std::move(dataset)), stream_(dataset_->streams_[0]->clone()), cursor_(cursor) {}

  std::vector<Corpus> corpora() const override { return corpora_of(dataset_->sources_); }

  u64 available(u64 wanted) override {
    Cursor ahead = cursor_;
    return stream_->skip(ahead, wanted);
  }

  void skip(u64 count) override { stream_->skip(cursor_, count); }

  void take(u64 count, Rows& out) override {
    for (; count > 0; --count) {
      stream_->skip(cursor_, 1);
      stream_->append_last(cursor_, 0, out);
    }
  }

 private:
  std::shared_ptr<const Dataset> dataset_;
  std::unique_ptr<RowStream> stream_;
  Cursor cursor_;
};

/// The rows of a blend or an endless stream. `skip` only counts, and a source's cursor catches up
/// when one of its rows is next taken.
///
/// A saved state needs the cursors of all sources, even those of which only other ranks have had
/// rows. So `end_batch` moves a second set of cursors, the scouts, past every row. That counts the
/// rows of each window on the way, after which `advance` can get there without reading.
class Dataset::MixedRows final : public RowSequence {
 public:
  MixedRows(std::shared_ptr<const Dataset> dataset, Place place)
      : dataset_(std::move(dataset)),
        row_(place.rows),
        cursors_(std::move(place.cursors)),
        passed_(dataset_->schedule_.counts(row_)),
        streams_(cursors_.size()),
        first_row_(row_),
        scouted_rows_(row_),
        scouts_(cursors_),
        scouted_(passed_) {
    for (const Source& source : dataset_->sources_) total_weight_ += source.weight;
  }

  std::vector<Corpus> corpora() const override { return corpora_of(dataset_->sources_); }
  u64 available(u64 wanted) override { return std::min(wanted, dataset_->end_row() - row_); }

  void skip(u64 count) override {
    row_ += count;
    needs_scouts_ |= count > 0 && dataset_->order_.has_windows();
  }

  void take(u64 count, Rows& out) override {
    for (; count > 0; --count) {
      const auto [source, earlier] = dataset_->schedule_.at(row_++);
      RowStream& stream = stream_of(source);
      dataset_->skip_across_epochs(source, stream, cursors_[source], earlier + 1 - passed_[source]);
      passed_[source] = earlier + 1;
      stream.append_last(cursors_[source], static_cast<i32>(source), out);
    }
  }

  // Such rows are mostly just looked at, so no state is saved after them.
  void expect_little() override { is_brief_ = true; }

  void end_batch() override {
    if (is_brief_ || !needs_scouts_ || row_ <= scouted_rows_) return;
    // This takes time for each source, so with many sources it is done for several batches at once.
    scouted_rows_ = row_ + std::min<u64>(4 * scouts_.size(), (row_ - first_row_) / 4);
    const std::vector<u64> counts = dataset_->schedule_.counts(scouted_rows_);
    for (u64 source = 0; source < scouts_.size(); ++source) {
      if (counts[source] > scouted_[source]) scout(source, counts[source]);
    }
  }

 private:
  void scout(u64 source, u64 turns) {
    RowStream& stream = stream_of(source);
    try {
      dataset_->skip_across_epochs(source, stream, scouts_[source], turns - scouted_[source]);
      scouted_[source] = turns;
    } catch (const std::runtime_error&) {
      // The error belongs to the batch that needs this source, which may be another rank's.
      scouted_[source] = kUnlimited;
    }
    stream.trim();
  }

  RowStream& stream_of(u64 source) {
    if (streams_[source] == nullptr) {
      const u128 share = u128{kBlendPieces} * dataset_->sources_[source].weight / total_weight_;
      streams_[source] =
          dataset_->streams_[source]->clone(std::max(static_cast<u64>(share), kFewestPieces));
    }
    return *streams_[source];
  }

  std::shared_ptr<const Dataset> dataset_;
  u64 row_;
  std::vector<Cursor> cursors_;
  /// For each source, how many of its turns in the schedule its cursor has moved past.
  std::vector<u64> passed_;
  std::vector<std::unique_ptr<RowStream>> streams_;
  u64 total_weight_ = 0;

  bool is_brief_ = false;
  bool needs_scouts_ = false;
  u64 first_row_;
  u64 scouted_rows_;
  std::vector<Cursor> scouts_;
  std::vector<u64> scouted_;  ///< As `passed_`, for `scouts_`. kUnlimited after an error.
};

Dataset::Dataset(std::vector<Source> sources, const Order& order, bool endless)
    : Dataset(sources, order, endless, schedule_of(sources, order), nullptr) {}

Dataset::Dataset(std::vector<Source> sources, const Order& order, bool endless,
                 const Schedule& schedule, const Dataset* counted)
    : sources_(std::move(sources)),
      order_(order),
      schedule_(schedule),
      lanes_(lanes_of(sources_, order.lanes,
                      schedule.period() == kUnlimited ? kWeightScale : schedule.period())),
      endless_(endless) {
  const auto make = order.has_windows() ? packed_stream : concat_stream;
  for (const auto& [name, corpus, weight, shelf] : sources_) {
    const u64 i = streams_.size();
    if (order.has_blocks()) {
      streams_.push_back(std::make_unique<BlockStream>(corpus, order, name, lanes_[i], shelf));
    } else {
      streams_.push_back(counted ? counted->streams_[i]->clone() : make(corpus, order, name));
    }
  }
}

std::shared_ptr<Dataset> Dataset::reweighted(const Schedule& schedule) const {
  std::vector<Source> sources = sources_;
  for (u64 i = 0; i < sources.size(); ++i) {
    sources[i].weight = schedule.weight_of(i);
    if (sources[i].weight == 0) sources[i].shelf->take();
  }
  return std::shared_ptr<Dataset>(
      new Dataset(std::move(sources), order_, endless_, schedule, this));
}

void Dataset::free_blocks() const {
  for (const Source& source : sources_) source.shelf->take();
}

u64 Dataset::count_rows(u64 source) const {
  Cursor top;
  return streams_.at(source)->clone()->skip(top, kUnlimited);
}

Tally Dataset::audit(u64 source) const {
  Tally tally = streams_.at(source)->clone()->audit();
  // Only a packing with windows can leave tokens out of the rows, and so it counts by itself.
  const Corpus& corpus = sources_[source].corpus;
  if (!order_.has_windows()) tally.excluded_tokens = corpus.count_excluded({0, corpus.size()});
  return tally;
}

Place Dataset::advance(Place place, u64 count) const {
  if (is_lone()) {
    place.rows += streams_[0]->clone()->skip(place.cursors.at(0), count);
    return place;
  }
  count = std::min(count, end_row() - std::min(place.rows, end_row()));
  const std::vector<u64> before = schedule_.counts(place.rows);
  const std::vector<u64> after = schedule_.counts(place.rows += count);
  for (u64 i = 0; i < sources_.size(); ++i) {
    if (after[i] == before[i]) continue;
    skip_across_epochs(i, *streams_[i]->clone(), place.cursors.at(i), after[i] - before[i]);
  }
  return place;
}

Place Dataset::between(const Place& first, const Place& last, u64 rows) const {
  const std::vector<u64> at_first = schedule_.counts(first.rows);
  const std::vector<u64> at_last = schedule_.counts(last.rows);
  const std::vector<u64> wanted = schedule_.counts(rows);
  Place place{rows, first.cursors};
  for (u64 i = 0; i < sources_.size(); ++i) {
    const u64 forward = wanted[i] - at_first[i];
    const u64 back = at_last[i] - wanted[i];
    if (forward == 0) continue;
    const std::unique_ptr<RowStream> stream = streams_[i]->clone();
    Cursor& cursor = place.cursors.at(i);
    const Cursor& later = last.cursors.at(i);
    if (forward <= back || !order_.has_windows()) {
      skip_across_epochs(i, *stream, cursor, forward);
    } else if (back < later.row) {
      cursor = stream->rewind(later, later.row - back);
    } else {
      // The row is in an earlier epoch. The two cursors tell how long an epoch is, without a pass.
      const u64 epochs = later.epoch - cursor.epoch;
      const u64 epoch_rows = epochs == 0 ? 0 : (cursor.row + forward + back - later.row) / epochs;
      if (epoch_rows == 0) throw StateError("the saved position is damaged. Load an earlier one.");
      const u64 index = cursor.row + forward - 1;
      const Cursor end = stream->end_of(cursor.epoch + index / epoch_rows, epoch_rows);
      cursor = stream->rewind(end, index % epoch_rows + 1);
    }
  }
  return place;
}

bool Dataset::may_stall() const {
  return std::ranges::any_of(sources_, &Corpus::may_stall, &Source::corpus);
}

u64 Dataset::bytes_held(const Place& place, u64 ranks) const {
  u64 bytes = 0;
  for (u64 i = 0; i < sources_.size() && order_.has_blocks(); ++i) {
    const Corpus& corpus = sources_[i].corpus;
    if (sources_[i].weight == 0 || !corpus.may_stall()) continue;
    const Grid& kept = place.cursors.at(i).grid;
    const Grid grid = kept.lanes > 0 ? kept : grid_for(corpus.size(), order_, lanes_[i]);
    const u64 tokens = ceil_div(grid.lanes, ranks) * grid.block_rows * grid.seq_len;
    bytes += Excerpt::tokens_held(corpus, std::min(tokens, corpus.size())) * corpus.type().width;
  }
  return bytes;
}

std::shared_ptr<RowSource> Dataset::rows_from(Place place) const {
  std::vector<Shelf*> shelves;
  for (const Source& source : sources_) shelves.push_back(source.shelf.get());
  limit_shelves(shelves, kMostShelvedAhead);
  if (order_.has_blocks() && order_.shuffle) {
    const u64 end = is_lone() ? advance(place, kUnlimited).rows : end_row();
    return lane_rows(sources_, order_, schedule_, lanes_, std::move(place), end);
  }
  if (!is_lone()) return std::make_shared<MixedRows>(shared_from_this(), std::move(place));
  return std::make_shared<EpochRows>(shared_from_this(), place.cursors.at(0));
}

std::optional<std::string> Dataset::first_loss() const {
  for (const auto& stream : streams_) {
    if (auto loss = stream->first_loss()) return loss;
  }
  return std::nullopt;
}

void Dataset::skip_across_epochs(u64 source, RowStream& stream, Cursor& cursor, u64 count) const {
  count -= stream.skip(cursor, count);
  if (count == 0) return;
  // An epoch in which seq_len changed has another number of rows than those after it.
  if (order_.has_blocks()) count -= stream.skip(cursor = {.epoch = cursor.epoch + 1}, count);
  if (count == 0) return;
  const u64 epoch_rows = cursor.row;
  if (epoch_rows == 0) {
    throw ConfigError("overflow drops every document of source '", sources_[source].name,
                      "', as none fits in a row. Raise seq_len, or choose another overflow.");
  }
  const u64 whole_epochs = (count - 1) / epoch_rows;
  cursor = {.epoch = cursor.epoch + 1 + whole_epochs};
  stream.skip(cursor, count - whole_epochs * epoch_rows);
}

}  // namespace tokenfeed
