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

#include "prefetch/buffer_pool.h"
#include "prefetch/bundle.h"

namespace tokenfeed {

struct PrefetchOptions {
  u64 num_threads = 1;
  u64 depth = 2;         ///< How many batches may be filled ahead.
  bool lent = false;     ///< Buffers come from `lend`, not from a pool.
  u64 bundle_bytes = 0;  ///< The limit on `Bundle::bytes`.
};

struct Batch {
  BufferPool::Buffer buffer;
  Counts counts;
};

/// Makes batches in the background, and hands them over in order.
///
/// One thread, the reader, keeps a few `Bundle`s ready. Only it and its jobs touch files.
///
/// The workers fill batches from those bundles: batch i goes to `slots_[i % depth]`, so the number
/// of workers can't affect the order. If a batch fails, its error is thrown when its turn comes.
/// A consumer that would have to wait fills small batches itself.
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
  /// Waits until `is_ready()`, and returns false if the time runs out first.
  bool wait_for(std::chrono::milliseconds timeout);

  /// The next batch, or nothing at the end and after `stop`. It never waits.
  std::optional<Batch> take();

  /// Tells the threads to end, and returns whether they have. If so, nothing more is written to any
  /// buffer. The reader may be stuck in a read, so this waits only briefly, and only the first
  /// time.
  bool stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Slot {
    std::optional<Batch> batch;
    std::exception_ptr error;
    /// Until the batch is taken, its blocks are kept for a run that may start there; see `Shelf`.
    std::shared_ptr<const Bundle> bundle;
  };

  /// Who fills the next batch ahead of the consumer.
  enum class Filler { kNone, kWorkers, kReader };

  void start(const char* name, void (Prefetcher::*work)());
  void join();
  void read_bundles();
  void fill_batches();

  // The caller of these must hold `mutex_`.
  void fill_next(BatchBuilder& builder, Lock& lock);
  bool ready() const;
  bool can_fill() const;
  Filler filler() const;
  /// Also unlocks.
  void wake_fillers(Lock& lock);

  const std::vector<Corpus> corpora_;
  const FillSpec spec_;
  const PrefetchOptions options_;
  const std::shared_ptr<BufferPool> pool_;
  std::optional<Batcher> batcher_;  ///< Only the reader uses it.

  std::mutex mutex_;
  std::condition_variable reader_wakeup_, worker_wakeup_, consumer_wakeup_, stopper_wakeup_;
  std::deque<std::shared_ptr<const Bundle>>
      bundles_;              ///< Those with a batch that nobody has begun.
  u64 begun_of_bundle_ = 0;  ///< How many of the first one's have been.
  bool has_read_all_ = false;
  std::exception_ptr reading_error_;
  std::deque<std::byte*> lent_;
  std::vector<Slot> slots_;
  u64 begun_ = 0;  ///< How many batches a thread has begun to fill.
  u64 taken_ = 0;
  u64 running_ = 0;  ///< How many of `threads_` have not yet finished their work.
  std::atomic<bool> stopping_ = false;
  std::atomic<int> consumers_cpu_ = -1;  ///< The CPU on which `take` last ran.

  const bool is_small_;  ///< Whether the consumer may fill batches.
  bool consumer_is_filling_ = false;
  bool is_hurried_ = false;  ///< Whether it asks for small batches without a pause.
  u64 cpus_ = kUnlimited;    ///< How many the threads may use, the consumer's included.
  std::chrono::steady_clock::time_point last_taken_at_;
  BatchBuilder consumers_builder_;
  std::vector<std::thread> threads_;
};

}  // namespace tokenfeed
