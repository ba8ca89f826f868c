#include "prefetch/prefetcher.h"

#include <utility>

#include "base/interrupt.h"
#include "base/thread.h"
#include "prefetch/cpu_avoider.h"

namespace tokenfeed {
namespace {

constexpr u64 kMostBundles = 3;
/// Ctrl-C is not noticed while the consumer fills a batch, so it fills none that is larger.
constexpr u64 kMostSmallTokens = u64{1} << 22;
constexpr auto kShortStep = std::chrono::microseconds(250);
constexpr auto kPatienceAtStop = std::chrono::milliseconds(100);

bool is_small(const FillSpec& spec, const Slicing& slicing) {
  const u64 ranks = spec.needs_other_ranks() ? slicing.world_size : 1;
  return ranks * spec.layout.shape().batch_size * spec.layout.shape().seq_len <= kMostSmallTokens;
}

}  // namespace

Prefetcher::Prefetcher(std::shared_ptr<RowSource> source, const Slicing& slicing, FillSpec spec,
                       const PrefetchOptions& options)
    : corpora_(source->corpora()),
      spec_(std::move(spec)),
      options_(options),
      pool_(std::make_shared<BufferPool>(spec_.buffer_bytes(), 2 * options.depth + 2)),
      batcher_(std::in_place, std::move(source), slicing, spec_.needs_other_ranks()),
      slots_(options.depth),
      is_small_(is_small(spec_, slicing)),
      consumers_builder_(spec_, corpora_) {
  try {
    start("tokenfeed-plan", &Prefetcher::read_bundles);
    for (u64 i = 0; i < options.num_threads; ++i)
      start("tokenfeed-fill", &Prefetcher::fill_batches);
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
  const Lock lock(mutex_);
  threads_.push_back(start_thread(name, [this, work] {
    const InterruptScope scope(stopping_);
    (this->*work)();
    const Lock ending(mutex_);
    --running_;
    stopper_wakeup_.notify_all();
  }));
  ++running_;
}

void Prefetcher::join() {
  Lock lock(mutex_);
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
}

bool Prefetcher::stop() {
  const auto all_ended = [this] { return running_ == 0 && !consumer_is_filling_; };
  Lock lock(mutex_);
  if (!stopping_.exchange(true)) {
    for (auto* each : {&reader_wakeup_, &worker_wakeup_, &consumer_wakeup_}) each->notify_all();
    stopper_wakeup_.wait_for(lock, kPatienceAtStop, all_ended);
    pool_->close();
    for (Slot& slot : slots_) slot = {};
    bundles_.clear();
  }
  if (!all_ended()) return false;
  batcher_.reset();  // Its blocks go to their shelves now.
  lock.unlock();
  join();
  return true;
}

bool Prefetcher::ready() const {
  const Slot& slot = slots_[taken_ % slots_.size()];
  return stopping_ || slot.batch || slot.error ||
         (has_read_all_ && bundles_.empty() && begun_ == taken_);
}

bool Prefetcher::can_fill() const {
  return !bundles_.empty() && begun_ - taken_ < slots_.size() && (!options_.lent || !lent_.empty());
}

// With so few CPUs, a worker would take turns with the reader or a hurried consumer, which would
// then wait for the batch that it has begun. So on two CPUs the reader fills in its spare time
// instead.
Prefetcher::Filler Prefetcher::filler() const {
  if (!can_fill()) return Filler::kNone;
  if (!is_hurried_ || cpus_ > 2) return Filler::kWorkers;
  return cpus_ == 2 ? Filler::kReader : Filler::kNone;
}

// Waking a thread takes as long as filling a small batch, so that waits until half the slots are
// free.
void Prefetcher::wake_fillers(Lock& lock) {
  const Filler due = begun_ - taken_ <= slots_.size() / 2 ? filler() : Filler::kNone;
  lock.unlock();
  if (due == Filler::kWorkers) worker_wakeup_.notify_all();
  if (due == Filler::kReader) reader_wakeup_.notify_one();
}

// The first bundle is one batch, so that the start is instant. Each later one is as large as all
// those before it together, up to a limit.
void Prefetcher::read_bundles() try {
  BatchBuilder builder(spec_, corpora_);
  CpuAvoider cpus;
  std::vector<std::shared_ptr<const Bundle>> made;  // So that the consumer needn't free them.
  for (u64 bytes_read = 0;; bytes_read += made.back()->bytes()) {
    std::erase_if(made, [](const auto& each) { return each.use_count() == 1; });
    made.push_back(std::make_shared<Bundle>(*batcher_, corpora_, spec_,
                                            std::min(bytes_read, options_.bundle_bytes)));
    Lock lock(mutex_);
    if (stopping_) return;
    if (made.back()->size() > 0) bundles_.push_back(made.back());
    has_read_all_ = made.back()->is_last();
    reading_error_ = made.back()->error();
    const bool is_ahead = bundles_.size() == kMostBundles;
    consumer_wakeup_.notify_all();
    wake_fillers(lock);
    if (has_read_all_) return;
    // A reader that is behind takes any CPU, and so do its jobs, as the consumer will wait anyway.
    cpus.avoid(is_ahead ? consumers_cpu_.load() : -1);
    for (lock.lock(); !stopping_ && bundles_.size() == kMostBundles;) {
      filler() == Filler::kReader ? fill_next(builder, lock) : reader_wakeup_.wait(lock);
    }
    if (stopping_) return;
  }
} catch (const std::exception&) {
  const Lock lock(mutex_);
  has_read_all_ = true;
  reading_error_ = std::current_exception();
  consumer_wakeup_.notify_all();
}

void Prefetcher::fill_batches() {
  BatchBuilder builder(spec_, corpora_);
  CpuAvoider cpus;
  const u64 allowed = count_allowed_cpus();
  Lock lock(mutex_);
  cpus_ = allowed;
  while (true) {
    worker_wakeup_.wait(lock, [this] { return stopping_ || filler() == Filler::kWorkers; });
    if (stopping_) return;
    fill_next(builder, lock);
    lock.unlock();
    cpus.avoid(consumers_cpu_);
    lock.lock();
  }
}

void Prefetcher::fill_next(BatchBuilder& builder, Lock& lock) {
  const u64 number = begun_++, index = begun_of_bundle_++;
  std::shared_ptr<const Bundle> bundle = bundles_.front();
  const bool ends_bundle = begun_of_bundle_ == bundle->size();
  if (ends_bundle) {
    bundles_.pop_front();
    begun_of_bundle_ = 0;
  }
  BufferPool::Buffer buffer;
  if (options_.lent) {
    buffer.reset(lent_.front());
    lent_.pop_front();
  }
  lock.unlock();
  Slot result;
  try {
    if (!options_.lent) buffer = pool_->take();
    const Counts counts = bundle->fill(index, builder, buffer.get());
    result.batch = {std::move(buffer), counts};
  } catch (const std::exception&) {
    result.error = std::current_exception();
  }
  if (bundle->has_blocks()) result.bundle = bundle;
  bundle.reset();  // First, so that the next bundle can have its memory.
  if (ends_bundle) reader_wakeup_.notify_one();
  lock.lock();
  if (!stopping_) slots_[number % slots_.size()] = std::move(result);
  if (number == taken_) consumer_wakeup_.notify_all();
}

void Prefetcher::lend(std::byte* buffer) {
  Lock lock(mutex_);
  lent_.push_back(buffer);
  wake_fillers(lock);
}

bool Prefetcher::is_ready() {
  const Lock lock(mutex_);
  return ready();
}

bool Prefetcher::wait_for(std::chrono::milliseconds timeout) {
  const auto until = std::chrono::steady_clock::now() + timeout;
  // Ctrl-C is not checked while filling, as it would be stored as the batch's error.
  const InterruptScope scope(stopping_);
  Lock lock(mutex_);
  const auto has_work = [this] { return is_small_ && !consumer_is_filling_ && can_fill(); };
  while (consumer_wakeup_.wait_until(lock, until, [&] { return ready() || has_work(); })) {
    if (ready()) return true;
    consumer_is_filling_ = true;
    fill_next(consumers_builder_, lock);
    consumer_is_filling_ = false;
    if (stopping_) stopper_wakeup_.notify_all();
  }
  return false;
}

std::optional<Batch> Prefetcher::take() {
  if (const int cpu = sched_getcpu(); cpu != consumers_cpu_) consumers_cpu_ = cpu;
  Lock lock(mutex_);
  if (stopping_) return std::nullopt;
  Slot& slot = slots_[taken_ % slots_.size()];
  if (slot.error) std::rethrow_exception(slot.error);
  if (!slot.batch) {
    if (reading_error_) std::rethrow_exception(reading_error_);
    return std::nullopt;
  }
  std::optional<Batch> batch = std::exchange(slot.batch, std::nullopt);
  slot.bundle.reset();
  ++taken_;
  const auto now = std::chrono::steady_clock::now();
  is_hurried_ = is_small_ && now - std::exchange(last_taken_at_, now) < kShortStep;
  wake_fillers(lock);
  return batch;
}

}  // namespace tokenfeed
