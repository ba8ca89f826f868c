#include <atomic>
#include <numeric>

#include "base/error.h"
#include "plan/permutation.h"
#include "plan/windows/window.h"

namespace tokenfeed {
namespace {

/// What all clones of a stream share. It takes no lock, so a forked child can go on using it.
struct Shared {
  Shared(const Corpus& data, const Order& settings, std::string_view source)
      : corpus(data),
        order(settings),
        name(source),
        rows_plus_one(settings.count_windows(data.size())) {}
  ~Shared() { delete first_loss; }

  const Corpus corpus;
  const Order order;
  const std::string name;
  /// For each window, its number of rows plus one; or 0 if it has not been planned yet.
  std::vector<std::atomic<u64>> rows_plus_one;
  /// Describes the first document that was truncated or dropped. Null while there is none.
  std::atomic<const std::string*> first_loss = nullptr;
};

/// The rows of greedy, best_fit and single. With shuffling, each epoch permutes the windows, and
/// the rows in each.
class PackedStream final : public RowStream {
 public:
  PackedStream(std::shared_ptr<Shared> shared, u64 piece_budget)
      : shared_(std::move(shared)),
        planner_(shared_->corpus, shared_->order, shared_->name),
        piece_budget_(piece_budget),
        windows_(planner_.num_windows(), shared_->order.shuffle,
                 shared_->order.key(shared_->name, "windows")) {}

  std::unique_ptr<RowStream> clone(u64 piece_budget) const override {
    return std::make_unique<PackedStream>(shared_, piece_budget);
  }

  u64 skip(Cursor& cursor, u64 count) override {
    Cursor probe = cursor;
    u64 left = count;
    for (; left > 0 && probe.group < planner_.num_windows(); ++probe.group) {
      // A cursor that is sure to stay in its window can move without reading that window.
      const u64 fewest = planner_.fewest_rows();
      const u64 rows =
          left <= fewest - std::min(fewest, probe.group_row) ? fewest : rows_in(window_at(probe));
      if (probe.group_row > rows) throw_misplaced(probe);
      if (const u64 step = std::min(left, rows - probe.group_row); step > 0) {
        probe.row += step;
        probe.group_row += step;
        left -= step;
        cursor = probe;
      }
      probe.group_row = 0;
    }
    return count - left;
  }

  Cursor rewind(Cursor cursor, u64 row) override {
    while (cursor.row - row >= cursor.group_row) {
      if (cursor.group == 0 || cursor.group >= planner_.num_windows()) throw_misplaced(cursor);
      cursor.row -= cursor.group_row;
      --cursor.group;
      cursor.group_row = rows_in(window_at(cursor));
    }
    return {cursor.epoch, row, cursor.group, cursor.group_row - (cursor.row - row)};
  }

  Cursor end_of(u64 epoch, u64 rows) override {
    Cursor end{epoch, rows, planner_.num_windows() - 1};
    end.group_row = rows_in(window_at(end));
    return end;
  }

  void trim() override {
    if (counted_ &&
        counted_->second.packed.items.size() + held_rows_.packed.items.size() > piece_budget_) {
      counted_.reset();
    }
  }

  void append_last(const Cursor& cursor, i32 source, Rows& out) override {
    const u64 index = cursor.group_row - 1;
    if (held_.epoch != cursor.epoch || held_.group != cursor.group ||
        !Range{held_.group_row, held_.group_row + held_rows_.packed.num_rows()}.contains(index)) {
      hold_from({cursor.epoch, cursor.row - 1, cursor.group, index});
    }
    const std::span<const PieceTable::Id> ids = held_rows_.packed.row(index - held_.group_row);
    Range document;
    if (const Piece first = held_rows_.pieces[ids[0]];
        first.continues && !held_rows_.cropped.empty()) {
      document = *std::ranges::lower_bound(held_rows_.cropped, first.start, {}, &Range::begin);
    }
    out.add_row(
        {.source = source, .epoch = cursor.epoch, .number = cursor.row - 1, .cropped = document});
    if (document.size() == 0) {
      for (const PieceTable::Id id : ids) out.add_piece(held_rows_.pieces[id]);
      return;
    }
    const u64 seq_len = shared_->order.seq_len;
    const u64 start = document.begin + below(key("crops", cursor.epoch).bits(document.begin),
                                             document.size() - seq_len + 1);
    out.add_piece({start, static_cast<u32>(seq_len), start + seq_len < document.end});
  }

  Tally audit() override {
    Tally total;
    for (u64 window = 0; window < planner_.num_windows(); ++window) {
      const Window planned = plan(window);
      const Tally& part = planned.tally;
      if (shared_->corpus.exclusions() != nullptr) {
        for (const PieceTable::Id id : planned.packed.items) {
          const Piece piece = planned.pieces[id];
          total.excluded_tokens += shared_->corpus.count_excluded({piece.start, piece.end()});
        }
      }
      total.rows += part.rows;
      total.tokens += part.tokens;
      total.truncated_tokens += part.truncated_tokens;
      total.dropped_tokens += part.dropped_tokens;
    }
    return total;
  }

  std::optional<std::string> first_loss() const override {
    const std::string* const loss = shared_->first_loss;
    return loss != nullptr ? std::optional(*loss) : std::nullopt;
  }

 private:
  [[noreturn]] void throw_misplaced(const Cursor& cursor) const {
    throw StateError(
        message("the saved position, row ", cursor.group_row, " of window ", cursor.group,
                ", does not fit source '", shared_->name,
                "', so its data has changed. Restore it, or start without the state."));
  }

  Key key(std::string_view use, u64 epoch) const {
    return shared_->order.key(shared_->name, use).with(epoch);
  }

  u64 window_at(const Cursor& cursor) { return windows_(cursor.epoch, cursor.group); }

  Window plan(u64 window) {
    Window planned;
    // The window's row count is cached for good, so check at once that its files are unchanged.
    verified([&] { planned = planner_.plan(window); });
    const u64 before = shared_->rows_plus_one[window].exchange(planned.tally.rows + 1);
    if (before != 0 && before != planned.tally.rows + 1) {
      shared_->rows_plus_one[window] = before;
      throw ShardError(shared_->corpus.locate(0).shard.file->path(), "this corpus's documents ",
                       "have changed since it was opened. Restore the files, or open it again.");
    }
    if (planned.first_loss && shared_->first_loss == nullptr) {
      const auto* const loss = new std::string(planner_.describe_overflow(*planned.first_loss));
      const std::string* none = nullptr;
      if (!shared_->first_loss.compare_exchange_strong(none, loss)) delete loss;
    }
    return planned;
  }

  u64 rows_in(u64 window) {
    if (shared_->rows_plus_one[window] == 0) counted_.emplace(window, plan(window));
    return shared_->rows_plus_one[window] - 1;
  }

  /// Puts a window's rows from `first` on into `held_rows_`, in this epoch's order, as far as
  /// `piece_budget_` allows. In a blend of thousands of sources that is only part of a window, and
  /// the window is planned again for the next part.
  void hold_from(const Cursor& first) {
    const u64 window = window_at(first);
    held_rows_ = {};
    Window planned;
    if (counted_ && counted_->first == window) {
      planned = std::move(counted_->second);
      counted_.reset();
    } else {
      planned = plan(window);
    }
    const Packed<PieceTable::Id>& packed = planned.packed;
    if (piece_budget_ != kUnlimited) counted_.reset();

    std::vector<u32> order(packed.num_rows());
    std::iota(order.begin(), order.end(), u32{0});
    if (shared_->order.shuffle) {
      shuffle(std::span(order), key("rows", first.epoch).with(window));
    } else if (shared_->order.packing == Packing::kBestFit) {
      // Best fit leaves the rows with the longest pieces first, so mix them, in a fixed way.
      shuffle(std::span(order), Key().with(window));
    }

    Packed<PieceTable::Id> rows;
    rows.items.reserve(std::min(packed.items.size(), piece_budget_));
    for (u64 i = first.group_row; i < order.size(); ++i) {
      const u64 pieces = rows.items.size() + packed.row(order[i]).size();
      if (i > first.group_row && pieces > piece_budget_) break;
      rows.add_row_of(packed, order[i]);
    }
    planned.pieces.keep_only(rows.items);
    planned.packed = std::move(rows);
    held_ = first;
    held_rows_ = std::move(planned);
  }

  std::shared_ptr<Shared> shared_;
  WindowPlanner planner_;
  u64 piece_budget_;
  EpochOrder windows_;
  /// The last window that `rows_in` planned, with its number, so that `hold_from` needn't plan it
  /// again.
  std::optional<std::pair<u64, Window>> counted_;
  Cursor held_;  ///< The cursor just before the first of `held_rows_`.
  Window held_rows_;
};

}  // namespace

std::unique_ptr<RowStream> packed_stream(const Corpus& corpus, const Order& order,
                                         std::string_view name) {
  return std::make_unique<PackedStream>(std::make_shared<Shared>(corpus, order, name), kUnlimited);
}

}  // namespace tokenfeed
