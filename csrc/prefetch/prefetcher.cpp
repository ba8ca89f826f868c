#include "prefetch/prefetcher.h"

#include <utility>

#include "base/interrupt.h"
#include "base/thread.h"
#include "prefetch/cpu_avoider.h"
#include "prefetch/read_ahead.h"

namespace tokenfeed {
namespace {

// The first three constants limit the queue of plans. The planning thread sleeps when the queue is
// full, and is woken when it is half empty. Half of `kTokensPlannedAhead` is a whole window's
// tokens, so the workers have that much to fill while the next window is planned.
constexpr u64 kTokensPlannedAhead = u64{1} << 26;
constexpr u64 kMostPlans = 4096;
constexpr u64 kMostQueuedPieces = u64{1} << 18;
constexpr u64 kMostTokensForCallers = u64{1} << 22;
constexpr auto kPatience = std::chrono::microseconds(100);
constexpr auto kShortStep = std::chrono::microseconds(250);
constexpr auto kPatienceAtStop = std::chrono::milliseconds(100);

/// A pause for a spinning loop. It leaves the core to its other hardware thread, which may be
/// running the worker that we are waiting for.
void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

u64 plans_ahead(const BatchShape& shape) {
  return std::clamp<u64>(kTokensPlannedAhead / (shape.batch_size * shape.seq_len), 4, kMostPlans);
}

/// Whether batches are quick enough to fill on the caller's thread, where Ctrl-C is not noticed
/// until a batch is finished. They must be small, and come from files that can't stall.
bool is_brief(const FillSpec& spec, const Slicing& slicing, const std::vector<Corpus>& corpora) {
  const u64 ranks = spec.needs_other_ranks() ? slicing.world_size : 1;
  const BatchShape& shape = spec.layout.shape();
  return ranks * shape.batch_size * shape.seq_len <= kMostTokensForCallers &&
         std::ranges::none_of(corpora, &Corpus::may_stall);
}

/// How many batches are verified together. The consumer needs the other half of `depth` to go on
/// with meanwhile, and beside a large batch a `stat` costs nothing.
u64 group_size(u64 depth, u64 buffer_bytes) {
  constexpr u64 kGroupBytes = 4 << 20;
  return std::clamp<u64>(kGroupBytes / (buffer_bytes + 1), 1, ceil_div(depth, 2));
}

/// The plan's pieces. What is copied into memory for it counts as pieces too, at a rate that makes
/// `kMostQueuedPieces` stand for 64 MiB.
u64 pieces_in(const BatchPlan& plan, const std::vector<FetchAhead>& fetches) {
  constexpr u64 kBytesPerPiece = (64 << 20) / kMostQueuedPieces;
  u64 bytes = plan.rows.fetched_bytes();
  for (const FetchAhead& fetch : fetches) bytes += fetch.bytes();
  return plan.rows.num_pieces() + plan.other_ranks.num_pieces() + bytes / kBytesPerPiece;
}

}  // namespace

Prefetcher::Prefetcher(std::shared_ptr<RowSource> source, const Slicing& slicing, FillSpec spec,
                       const PrefetchOptions& options)
    : corpora_(source->corpora()),
      spec_(std::move(spec)),
      options_(options),
      is_distant_(std::ranges::any_of(corpora_, &Corpus::is_distant)),
      most_plans_(plans_ahead(spec_.layout.shape())),
      most_unverified_(group_size(options.depth, spec_.buffer_bytes())),
      pool_(std::make_shared<BufferPool>(spec_.buffer_bytes(), 2 * options.depth + 2)),
      batcher_(std::move(source), slicing, spec_.needs_other_ranks()),
      slots_(options.depth),
      callers_fill_(is_brief(spec_, slicing, corpora_)),
      has_deputy_(!callers_fill_ && !is_distant_ && options.depth > 1),
      callers_builder_(spec_, corpora_) {
  if (spec_.cutting() == Segmentation::kDocuments) batcher_.source().expect_boundaries();
  try {
    start("tokenfeed-plan", &Prefetcher::plan_batches);
    for (u64 i = 0; i < options.num_threads; ++i)
      start("tokenfeed-fill", &Prefetcher::fill_batches);
    if (has_deputy_) start("tokenfeed-help", &Prefetcher::fill_for_caller);
  } catch (...) {
    stop();
    join();
    throw;
  }
}

Prefetcher::~Prefetcher() {
  stop();
  join();
}

void Prefetcher::start(const char* name, void (Prefetcher::*work)()) {
  const std::lock_guard lock(mutex_);
  threads_.push_back(start_thread(name, [this, work] {
    const InterruptScope scope(stopping_);
    (this->*work)();
    const std::lock_guard ending(mutex_);
    --running_;
    stopper_wakeup_.notify_all();
  }));
  ++running_;
}

void Prefetcher::join() {
  std::unique_lock lock(mutex_);
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
}

bool Prefetcher::stop() {
  const auto all_ended = [this] { return running_ == 0 && !caller_is_filling_; };
  std::unique_lock lock(mutex_);
  if (!stopping_.exchange(true)) {
    planner_wakeup_.notify_all();
    worker_wakeup_.notify_all();
    deputy_wakeup_.notify_all();
    consumer_wakeup_.notify_all();
    stopper_wakeup_.wait_for(lock, kPatienceAtStop, all_ended);
    pool_->close();
    for (Slot& slot : slots_) slot = {};
    unverified_.clear();
    plans_.clear();  // This ends their fetching.
  }
  if (!all_ended()) return false;
  lock.unlock();
  join();
  return true;
}

bool Prefetcher::ready() const {
  const Slot& slot = slots_[taken_ % slots_.size()];
  return stopping_ || slot.batch || slot.error ||
         (planning_done_ && plans_.empty() && claimed_ == taken_);
}

bool Prefetcher::can_fill() const {
  return !plans_.empty() && claimed_ - taken_ < slots_.size() && (!options_.lent || !lent_.empty());
}

// The groups start small, so that the first batch does not wait for others.
bool Prefetcher::should_verify() const {
  return !unverified_.empty() &&
         (!can_fill() || unverified_.size() >= std::min(most_unverified_, taken_ + 1));
}

bool Prefetcher::runs_low() const { return can_fill() && claimed_ - taken_ <= slots_.size() / 2; }

// Without a CPU of its own, a worker would take turns with the caller or the planning thread. A
// caller that asks without a pause would then often wait for a batch that the worker has begun, so
// it is quicker alone.
bool Prefetcher::is_left_to_caller() const { return is_hurried_ && cpus_ <= 1u + is_planning_; }

bool Prefetcher::should_wake_workers() const { return !is_left_to_caller() && runs_low(); }

/// Whether the queue of plans is at least one `divisor`-th full.
bool Prefetcher::plans_exceed(u64 divisor) const {
  return plans_.size() >= most_plans_ / divisor ||
         (plans_.size() > 1 && queued_pieces_ >= kMostQueuedPieces / divisor);
}

void Prefetcher::plan_batches() {
  std::exception_ptr error;
  try {
    ReadAhead read_ahead(corpora_);
    CpuAvoider cpus;
    while (std::optional<BatchPlan> plan = next_plan()) {
      read_ahead.announce(plan->rows);
      cpus.avoid(consumers_cpu_);
      if (!enqueue(std::move(*plan))) break;
    }
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  batcher_.source().expect_nothing();
  const std::lock_guard lock(mutex_);
  planning_done_ = true;
  is_planning_ = false;
  planning_error_ = std::move(error);
  if (should_wake_workers()) worker_wakeup_.notify_all();
  consumer_wakeup_.notify_all();
}

std::optional<BatchPlan> Prefetcher::next_plan() {
  Evidence evidence;
  std::optional<BatchPlan> plan = [&] {
    const Witness witness(evidence);
    return batcher_.next();
  }();
  if (plan) {
    plan->evidence = std::move(evidence);
  } else {
    evidence.verify();  // A changed file can make the rows seem to end early.
  }
  return plan;
}

bool Prefetcher::enqueue(BatchPlan plan) {
  std::vector<FetchAhead> fetches;
  if (is_distant_) {
    const bool boundaries = spec_.cutting() == Segmentation::kDocuments;
    fetches.emplace_back(corpora_, plan.rows, Reads{true, boundaries});
    if (spec_.counts_losses()) {
      fetches.emplace_back(corpora_, plan.other_ranks, Reads{spec_.counts_from_ids, boundaries});
    }
  }
  const u64 pieces = pieces_in(plan, fetches);
  std::unique_lock lock(mutex_);
  if (stopping_) return false;
  queued_pieces_ += pieces;
  plans_.push_back({std::move(plan), pieces, std::move(fetches)});
  is_planning_ = !plans_exceed(1);
  if (should_wake_workers()) worker_wakeup_.notify_all();
  if (!is_planning_) planner_wakeup_.wait(lock, [this] { return stopping_ || !plans_exceed(2); });
  is_planning_ = true;
  return !stopping_;
}

void Prefetcher::fill_batches() {
  BatchBuilder builder(spec_, corpora_);
  CpuAvoider cpus;
  const u64 allowed = count_allowed_cpus();
  std::unique_lock lock(mutex_);
  cpus_ = allowed;
  const auto has_work = [this] { return can_fill() && !is_left_to_caller(); };
  while (true) {
    worker_wakeup_.wait(lock, [&] { return stopping_ || has_work() || should_verify(); });
    if (stopping_) return;
    if (const int cpu = consumers_cpu_; !cpus.avoids(cpu)) {
      lock.unlock();
      cpus.avoid(cpu);
      lock.lock();
    }
    if (should_verify()) verify_finished(lock);
    if (!stopping_ && has_work()) fill_next(builder, lock);
  }
}

void Prefetcher::fill_for_caller() {
  BatchBuilder builder(spec_, corpora_);
  std::unique_lock lock(mutex_);
  while (true) {
    deputy_wakeup_.wait(lock, [this] { return stopping_ || is_deputy_called_; });
    if (stopping_) return;
    while (!stopping_ && runs_low()) {
      fill_next(builder, lock);
      if (should_verify()) verify_finished(lock);
    }
    is_deputy_called_ = false;
    if (!unverified_.empty()) verify_finished(lock);
  }
}

void Prefetcher::fill_next(BatchBuilder& builder, std::unique_lock<std::mutex>& lock) {
  const u64 number = claimed_++;
  Slot result;
  Evidence evidence;
  {
    Queued queued = std::move(plans_.front());
    plans_.pop_front();
    queued_pieces_ -= queued.pieces;
    BatchPlan& plan = queued.plan;
    BufferPool::Buffer buffer;
    if (options_.lent) {
      buffer.reset(lent_.front());
      lent_.pop_front();
    }
    const bool wake_planner = !plans_exceed(2);
    lock.unlock();
    if (wake_planner) planner_wakeup_.notify_one();
    try {
      if (!options_.lent) buffer = pool_->take();
      const Counts counts = [&] {
        const Witness witness(plan.evidence);
        for (u64 i = 0; i < queued.fetches.size(); ++i) {
          queued.fetches[i].attach(corpora_, i == 0 ? plan.rows : plan.other_ranks);
        }
        return builder.fill(plan, buffer.get());
      }();
      result.batch = {std::move(buffer), counts};
      evidence = std::move(plan.evidence);
    } catch (const std::exception&) {
      result.error = std::current_exception();
    }
  }
  lock.lock();
  if (evidence.empty()) {
    publish(number, std::move(result));
  } else {
    unverified_.push_back({number, std::move(result), std::move(evidence)});
  }
}

void Prefetcher::verify_finished(std::unique_lock<std::mutex>& lock) {
  std::vector<Unverified> finished = std::exchange(unverified_, {});
  lock.unlock();
  for (Unverified& each : finished) {
    try {
      each.evidence.verify();
    } catch (const std::exception&) {
      each.slot = {std::nullopt, std::current_exception()};
    }
  }
  lock.lock();
  for (Unverified& each : finished) publish(each.number, std::move(each.slot));
}

void Prefetcher::publish(u64 number, Slot slot) {
  if (stopping_) return;
  slots_[number % slots_.size()] = std::move(slot);
  ++published_;
  if (number == taken_) consumer_wakeup_.notify_all();
}

void Prefetcher::lend(std::byte* buffer) {
  std::unique_lock lock(mutex_);
  lent_.push_back(buffer);
  const bool wake = should_wake_workers();
  lock.unlock();
  if (wake) worker_wakeup_.notify_all();
}

bool Prefetcher::is_ready() {
  const std::lock_guard lock(mutex_);
  return ready();
}

void Prefetcher::fill_meanwhile(std::chrono::steady_clock::time_point until) {
  // Ctrl-C is not checked during these fills, as it would be stored as the batch's error.
  const InterruptScope scope(stopping_);
  std::unique_lock lock(mutex_);
  if (std::exchange(caller_is_filling_, true)) return;
  while (!ready() && std::chrono::steady_clock::now() < until) {
    if (std::ranges::count(unverified_, taken_, &Unverified::number) > 0) {
      verify_finished(lock);
    } else if (can_fill()) {
      fill_next(callers_builder_, lock);
    } else {
      break;
    }
  }
  if (should_verify()) worker_wakeup_.notify_one();
  caller_is_filling_ = false;
  if (stopping_) stopper_wakeup_.notify_all();
}

bool Prefetcher::wait_for(std::chrono::milliseconds timeout) {
  const auto until = std::chrono::steady_clock::now() + timeout;
  if (callers_fill_) fill_meanwhile(until);

  // Spin briefly before sleeping: a small batch is filled in less time than it takes to fall asleep
  // and be woken.
  const u64 seen = published_;
  std::unique_lock lock(mutex_);
  if (ready()) return true;
  if (std::exchange(is_hurried_, false) && can_fill()) worker_wakeup_.notify_all();
  const bool calls = has_deputy_ && can_fill() && !std::exchange(is_deputy_called_, true);
  lock.unlock();
  if (calls) deputy_wakeup_.notify_one();
  const auto give_up = std::chrono::steady_clock::now() + kPatience;
  while (published_ == seen && std::chrono::steady_clock::now() < give_up) {
    for (int i = 0; i < 64 && published_ == seen; ++i) relax();
    if (published_ == seen) std::this_thread::yield();
  }

  lock.lock();
  return consumer_wakeup_.wait_until(lock, until, [this] { return ready(); });
}

std::optional<Batch> Prefetcher::take() {
  if (const int cpu = sched_getcpu(); cpu != consumers_cpu_) consumers_cpu_ = cpu;
  std::unique_lock lock(mutex_);
  if (stopping_) return std::nullopt;
  Slot& slot = slots_[taken_ % slots_.size()];
  if (slot.error) std::rethrow_exception(slot.error);
  if (!slot.batch) {
    if (planning_error_) std::rethrow_exception(planning_error_);
    return std::nullopt;
  }
  std::optional<Batch> batch = std::exchange(slot.batch, std::nullopt);
  ++taken_;
  if (callers_fill_) {
    const auto now = std::chrono::steady_clock::now();
    is_hurried_ = now - std::exchange(last_taken_at_, now) < kShortStep;
  }
  const bool wake = should_wake_workers();
  lock.unlock();
  if (wake) worker_wakeup_.notify_all();
  return batch;
}

}  // namespace tokenfeed
