#include "base/job.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/interrupt.h"
#include "base/thread.h"

namespace tokenfeed {

struct Job::State {
  std::function<void()> work;
  std::atomic<bool> is_claimed = false;  ///< Whoever sets this owns `work`.
  std::atomic<bool> is_unwanted = false;
  std::promise<void> result;
  std::shared_future<void> done = result.get_future();

  void run_unless_claimed() {
    if (is_claimed.exchange(true)) return;
    try {
      if (const auto own = std::exchange(work, nullptr); !is_unwanted) own();
      result.set_value();
    } catch (const std::exception&) {
      result.set_exception(std::current_exception());
    }
  }
};

namespace {

constexpr auto kLongestIdle = std::chrono::milliseconds(20);

struct Pool {
  std::mutex mutex;
  std::condition_variable wakeup;
  std::deque<std::weak_ptr<Job::State>> queue;
  u64 threads = 0;
  u64 idle = 0;
};

// It is never destroyed, as a job may still be running when the process exits. A forked child has
// none of the threads, and gets a pool of its own.
Pool* pool = new Pool;
[[maybe_unused]] const int renews_pool = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

void run_jobs() {
  std::unique_lock lock(pool->mutex);
  while (true) {
    ++pool->idle;
    pool->wakeup.wait_for(lock, kLongestIdle, [] { return !pool->queue.empty(); });
    --pool->idle;
    if (pool->queue.empty()) break;
    std::shared_ptr<Job::State> job = pool->queue.front().lock();
    pool->queue.pop_front();
    lock.unlock();
    if (job != nullptr) {
      const InterruptScope scope(job->is_unwanted);
      job->run_unless_claimed();
    }
    job.reset();
    lock.lock();
  }
  --pool->threads;
}

}  // namespace

Job::Job(std::function<void()> work) : state_(std::make_shared<State>()) {
  state_->work = std::move(work);
  const std::lock_guard lock(pool->mutex);
  pool->queue.push_back(state_);
  pool->wakeup.notify_one();
  has_thread_ = pool->queue.size() <= pool->idle;
  if (has_thread_ || pool->threads == kMostJobs) return;
  try {
    start_thread("tokenfeed-fetch", run_jobs).detach();
    ++pool->threads;
    has_thread_ = true;
  } catch (const std::system_error&) {
    // No thread could be started, so `wait` will do the work.
  }
}

void Job::abandon() {
  if (state_ != nullptr) state_->is_unwanted = true;
}

void Job::hurry() {
  const std::lock_guard lock(pool->mutex);
  if (!state_->is_claimed) pool->queue.push_front(state_);
}

void Job::wait() {
  if (!has_thread_) state_->run_unless_claimed();
  while (state_->done.wait_for(kPollInterval) != std::future_status::ready) {
    check_interrupt();
    state_->run_unless_claimed();
  }
  state_->done.get();
}

void Job::join() {
  state_->run_unless_claimed();
  state_->done.wait();
}

void in_parallel(u64 count, const std::function<void(u64)>& fn) {
  std::atomic<u64> next = 0;
  const auto work = [&] {
    try {
      for (u64 i = next++; i < count; i = next++) fn(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<Job> jobs;
  jobs.reserve(kMostJobs);
  try {
    while (jobs.size() + 1 < std::min(count, kMostJobs)) jobs.emplace_back(work).hurry();
    work();
    for (Job& job : jobs) job.wait();
  } catch (...) {
    next = count;
    for (Job& job : jobs) job.abandon();
    for (Job& job : jobs) job.join();
    throw;
  }
}

}  // namespace tokenfeed
