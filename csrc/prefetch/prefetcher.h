#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "fill/builder.h"
#include "prefetch/buffer_pool.h"
#include "stream/batcher.h"

namespace tokenfeed {

struct PrefetchOptions {
  u64 num_threads = 1;
  u64 depth = 2;      ///< How many batches may be filled ahead.
  bool lent = false;  ///< Buffers come from `lend`, not from a pool.
};

struct Batch {
  BufferPool::Buffer buffer;
  Counts counts;
  Evidence evidence;
};

/// Plans and fills batches in the background, and hands them over in order.
///
/// One thread plans, far ahead, since plans are small and a new window takes a while. The others
/// fill: batch i goes in slot i modulo the depth, so their number can't affect the order. An error
/// takes the place of its batch. Sleepers are woken at low-water marks, not for each batch.
class Prefetcher {
 public:
  Prefetcher(std::shared_ptr<RowSource> source, const Slicing& slicing, FillSpec spec,
             const PrefetchOptions& options);
  ~Prefetcher() { stop(); }

  /// The n-th batch is written to the n-th buffer lent, which must live until then or until `stop`.
  void lend(std::byte* buffer);

  /// Whether `take` may be called.
  bool is_ready();
  /// Rather than idle, it fills the batches that no thread has begun.
  bool wait_for(std::chrono::milliseconds timeout);

  /// The next batch, or nothing at the end and after `stop`.
  std::optional<Batch> take();

  /// Joins the threads. Nothing is written to a buffer afterwards.
  void stop();

 private:
  struct Slot {
    std::optional<Batch> batch;
    std::exception_ptr error;
  };

  void start_threads();
  void plan_batches();
  std::optional<BatchPlan> next_plan();
  bool enqueue(BatchPlan plan);
  void fill_batches();
  void fill_meanwhile(std::chrono::steady_clock::time_point until);

  // These need the lock.
  void fill_next(BatchBuilder& builder, std::unique_lock<std::mutex>& lock);
  bool ready() const;
  bool can_fill() const;
  bool should_wake_workers() const;
  bool plans_exceed(u64 divisor) const;

  const std::vector<Corpus> corpora_;
  const FillSpec spec_;
  const PrefetchOptions options_;
  const u64 most_plans_;
  const std::shared_ptr<BufferPool> pool_;
  Batcher batcher_;  ///< The planning thread's alone.

  std::mutex mutex_;
  std::condition_variable planner_wakeup_;
  std::condition_variable worker_wakeup_;
  std::condition_variable consumer_wakeup_;
  std::deque<BatchPlan> plans_;
  u64 queued_pieces_ = 0;
  bool planning_done_ = false;
  std::exception_ptr planning_error_;
  std::exception_ptr failure_;  ///< Of a batch that was taken, so none after it may be.
  std::deque<std::byte*> lent_;
  std::vector<Slot> slots_;
  u64 claimed_ = 0;
  u64 taken_ = 0;
  std::atomic<u64> filled_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> consumers_cpu_ = -1;

  const bool callers_fill_;
  std::mutex callers_mutex_;  ///< Held to fill on a caller's thread, and to join the others.
  BatchBuilder callers_builder_;
  std::vector<std::thread> threads_;
};

}  // namespace tokenfeed
