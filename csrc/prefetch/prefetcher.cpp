#include "prefetch/prefetcher.h"

#include <pthread.h>

#include <csignal>
#include <utility>

#include "base/error.h"
#include "base/interrupt.h"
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

struct Stopped : std::exception {};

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
/// until a batch is finished. They must be small, and come from mapped files, which by default are
/// not on a network.
bool is_brief(const FillSpec& spec, const Slicing& slicing, const std::vector<Corpus>& corpora) {
  const u64 ranks = spec.counts_global_batch() ? slicing.world_size : 1;
  const BatchShape& shape = spec.layout.shape();
  return ranks * shape.batch_size * shape.seq_len <= kMostTokensForCallers &&
         std::ranges::all_of(corpora, &Corpus::is_in_place);
}

u64 pieces_in(const BatchPlan& plan) {
  return plan.rows.num_pieces() + plan.other_ranks.num_pieces();
}

/// Blocks most signals on this thread while it lives. Threads started meanwhile inherit that, so
/// Ctrl-C goes to a thread that Python knows, and never to ours.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int own : {SIGBUS, SIGSEGV, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, own);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace

Prefetcher::Prefetcher(std::shared_ptr<RowSource> source, const Slicing& slicing, FillSpec spec,
                       const PrefetchOptions& options)
    : corpora_(source->corpora()),
      spec_(std::move(spec)),
      options_(options),
      most_plans_(plans_ahead(spec_.layout.shape())),
      pool_(std::make_shared<BufferPool>(spec_.buffer_bytes(), 2 * options.depth + 2)),
      batcher_(std::move(source), slicing, spec_.counts_global_batch()),
      slots_(options.depth),
      callers_fill_(is_brief(spec_, slicing, corpora_)),
      callers_builder_(spec_, corpora_) {
  try {
    start_threads();
  } catch (...) {
    stop();
    throw;
  }
}

void Prefetcher::start_threads() {
  const SignalsBlocked blocked;
  const auto start = [this](const char* name, void (Prefetcher::*work)()) {
    threads_.emplace_back([this, name, work] {
      pthread_setname_np(pthread_self(), name);
      const InterruptScope scope([this] {
        if (stopping_) throw Stopped();
      });
      (this->*work)();
    });
  };
  start("tokenfeed-plan", &Prefetcher::plan_batches);
  for (u64 i = 0; i < options_.num_threads; ++i) start("tokenfeed-fill", &Prefetcher::fill_batches);
}

void Prefetcher::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  planner_wakeup_.notify_all();
  worker_wakeup_.notify_all();
  consumer_wakeup_.notify_all();
  const std::lock_guard turn(callers_mutex_);
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  pool_->close();
}

bool Prefetcher::ready() const {
  const Slot& slot = slots_[taken_ % slots_.size()];
  return stopping_ || failure_ || slot.batch || slot.error ||
         (planning_done_ && plans_.empty() && claimed_ == taken_);
}

bool Prefetcher::can_fill() const {
  return !plans_.empty() && claimed_ - taken_ < slots_.size() && (!options_.lent || !lent_.empty());
}

bool Prefetcher::should_wake_workers() const {
  return can_fill() && claimed_ - taken_ <= slots_.size() / 2;
}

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
  const std::lock_guard lock(mutex_);
  planning_done_ = true;
  planning_error_ = std::move(error);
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
  std::unique_lock lock(mutex_);
  queued_pieces_ += pieces_in(plan);
  plans_.push_back(std::move(plan));
  if (should_wake_workers()) worker_wakeup_.notify_all();
  if (plans_exceed(1)) planner_wakeup_.wait(lock, [this] { return stopping_ || !plans_exceed(2); });
  return !stopping_;
}

void Prefetcher::fill_batches() {
  BatchBuilder builder(spec_, corpora_);
  CpuAvoider cpus;
  std::unique_lock lock(mutex_);
  while (true) {
    worker_wakeup_.wait(lock, [this] { return stopping_ || can_fill(); });
    if (stopping_) return;
    if (const int cpu = consumers_cpu_; !cpus.avoids(cpu)) {
      lock.unlock();
      cpus.avoid(cpu);
      lock.lock();
    }
    if (!stopping_ && can_fill()) fill_next(builder, lock);
  }
}

void Prefetcher::fill_next(BatchBuilder& builder, std::unique_lock<std::mutex>& lock) {
  const u64 number = claimed_++;
  Slot result;
  {
    BatchPlan plan = std::move(plans_.front());
    plans_.pop_front();
    queued_pieces_ -= pieces_in(plan);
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
        return builder.fill(plan, buffer.get());
      }();
      result.batch = {std::move(buffer), counts, std::move(plan.evidence)};
    } catch (const std::exception&) {
      result.error = std::current_exception();
    }
  }
  lock.lock();
  slots_[number % slots_.size()] = std::move(result);
  ++filled_;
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
  const std::unique_lock turn(callers_mutex_, std::try_to_lock);
  if (!turn) return;
  // Ctrl-C is not checked during these fills, as it would be stored as the batch's error.
  const InterruptScope scope([] {});
  std::unique_lock lock(mutex_);
  while (!ready() && can_fill() && std::chrono::steady_clock::now() < until) {
    fill_next(callers_builder_, lock);
  }
}

bool Prefetcher::wait_for(std::chrono::milliseconds timeout) {
  const auto until = std::chrono::steady_clock::now() + timeout;
  if (callers_fill_) fill_meanwhile(until);

  // Spin briefly before sleeping: a small batch is filled in less time than it takes to fall asleep
  // and be woken.
  const u64 seen = filled_;
  if (is_ready()) return true;
  const auto give_up = std::chrono::steady_clock::now() + kPatience;
  while (filled_ == seen && std::chrono::steady_clock::now() < give_up) {
    for (int i = 0; i < 64 && filled_ == seen; ++i) relax();
    if (filled_ == seen) std::this_thread::yield();
  }

  std::unique_lock lock(mutex_);
  return consumer_wakeup_.wait_until(lock, until, [this] { return ready(); });
}

std::optional<Batch> Prefetcher::take() {
  if (const int cpu = sched_getcpu(); cpu != consumers_cpu_) consumers_cpu_ = cpu;
  std::unique_lock lock(mutex_);
  if (stopping_) return std::nullopt;
  if (failure_) std::rethrow_exception(failure_);
  Slot& slot = slots_[taken_ % slots_.size()];
  if (slot.error) std::rethrow_exception(slot.error);
  if (!slot.batch) {
    if (planning_error_) std::rethrow_exception(planning_error_);
    return std::nullopt;
  }
  std::optional<Batch> batch = std::exchange(slot.batch, std::nullopt);
  ++taken_;
  const bool wake = should_wake_workers();
  lock.unlock();
  if (wake) worker_wakeup_.notify_all();
  // The files are checked only here, at the hand-over, so that one `stat` of a file also covers
  // every other batch that is already finished.
  try {
    batch->evidence.verify();
  } catch (const ShardError&) {
    lock.lock();
    failure_ = std::current_exception();
    throw;
  }
  return batch;
}

}  // namespace tokenfeed
