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
#include "prefetch/fetch_ahead.h"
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
};

/// Plans and fills batches in the background, and hands them over in order.
///
/// One thread plans. It runs far ahead, since plans are small and a new window takes a while. The
/// workers fill: batch i goes to `slots_[i % depth]`, so the number of workers can't affect the
/// order. If a batch fails, its error is thrown when that batch's turn comes.
///
/// A batch from mapped files goes to its slot only after its `Evidence` has been verified. That
/// is done for several batches together, so that one `stat` of a file covers them all.
///
/// The planning thread and the workers are not woken for each batch, but only when the queue that
/// they fill is half empty.
///
/// A consumer that would have to wait lends its CPU: it fills batches itself, or if that could keep
/// it from noticing Ctrl-C, it wakes one more thread, the deputy, to do so. Distant files
/// get no deputy, as it is their reads that are waited for.
class Prefetcher {
 public:
  Prefetcher(std::shared_ptr<RowSource> source, const Slicing& slicing, FillSpec spec,
             const PrefetchOptions& options);
  /// Waits for the threads, however long they take.
  ~Prefetcher();

  /// Lends a buffer: the n-th batch is written to the n-th buffer lent. The buffer must live until
  /// that batch has been taken, or until `stop` has returned true.
  void lend(std::byte* buffer);

  /// Whether `take` may be called.
  bool is_ready();
  /// Waits until `is_ready()`, and returns false if the time runs out first. If batches are quick
  /// to fill, the caller meanwhile does the work that no worker has begun.
  bool wait_for(std::chrono::milliseconds timeout);

  /// The next batch, or nothing at the end and after `stop`. It never waits, and reads no file.
  std::optional<Batch> take();

  /// Tells the threads to end, and returns whether they have. If so, nothing more is written to any
  /// buffer. A thread may be stuck in a read, so this waits only briefly, and only the first time.
  bool stop();

 private:
  struct Slot {
    std::optional<Batch> batch;
    std::exception_ptr error;
  };

  struct Queued {
    BatchPlan plan;
    u64 pieces;  ///< What it adds to `queued_pieces_`.
    /// Only with distant files: for the plan's rows, and for other ranks' if they are read.
    std::vector<FetchAhead> fetches;
  };

  struct Unverified {
    u64 number;
    Slot slot;
    Evidence evidence;
  };

  void start(const char* name, void (Prefetcher::*work)());
  void join();
  void plan_batches();
  std::optional<BatchPlan> next_plan();
  bool enqueue(BatchPlan plan);
  void fill_batches();
  void fill_for_caller();
  void fill_meanwhile(std::chrono::steady_clock::time_point until);

  // The caller of these must hold `mutex_`.
  void fill_next(BatchBuilder& builder, std::unique_lock<std::mutex>& lock);
  void verify_finished(std::unique_lock<std::mutex>& lock);
  void publish(u64 number, Slot slot);
  bool ready() const;
  bool should_verify() const;
  bool can_fill() const;
  bool runs_low() const;
  bool is_left_to_caller() const;
  bool should_wake_workers() const;
  bool plans_exceed(u64 divisor) const;

  const std::vector<Corpus> corpora_;
  const FillSpec spec_;
  const PrefetchOptions options_;
  const bool is_distant_;  ///< Whether any of the corpora is.
  const u64 most_plans_;
  const u64 most_unverified_;
  const std::shared_ptr<BufferPool> pool_;
  Batcher batcher_;  ///< Only the planning thread uses it.

  std::mutex mutex_;
  std::condition_variable planner_wakeup_;
  std::condition_variable worker_wakeup_;
  std::condition_variable deputy_wakeup_;
  std::condition_variable consumer_wakeup_;
  std::condition_variable stopper_wakeup_;
  std::deque<Queued> plans_;
  u64 queued_pieces_ = 0;
  bool is_planning_ = true;  ///< False while the planning thread sleeps.
  bool planning_done_ = false;
  std::exception_ptr planning_error_;
  std::deque<std::byte*> lent_;
  std::vector<Unverified> unverified_;
  std::vector<Slot> slots_;
  u64 claimed_ = 0;  ///< How many batches a thread has begun to fill.
  u64 taken_ = 0;
  u64 running_ = 0;  ///< How many of `threads_` have not yet finished their work.
  std::atomic<u64> published_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> consumers_cpu_ = -1;  ///< The CPU on which `take` last ran.

  const bool callers_fill_;  ///< Whether `wait_for` may fill batches on its caller's thread.
  const bool has_deputy_;
  bool caller_is_filling_ = false;
  bool is_deputy_called_ = false;
  u64 cpus_ = kUnlimited;    ///< How many the threads may use, the consumer's included.
  bool is_hurried_ = false;  ///< Whether a caller that may fill asks for batches without a pause.
  std::chrono::steady_clock::time_point last_taken_at_;
  BatchBuilder callers_builder_;
  std::vector<std::thread> threads_;
};

}  // namespace tokenfeed
