// A thread pool, and a thread that runs a task periodically.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "base/mutex.h"

namespace sparsekv {

// The longest that a call waits for memory, log space or a busy variable.
inline constexpr std::chrono::seconds kLongestWait{120};

// Workers behind a bounded queue. Thread-safe. The destructor runs what is still queued.
class ThreadPool {
 public:
  ThreadPool(size_t threads, size_t queue_limit);
  ~ThreadPool();

  // Returns false, and drops the task, if the queue is full.
  bool TrySubmit(std::function<void()> task);

  // Runs body(0) ... body(count - 1) on up to `width` threads, and waits for them. The calling
  // thread takes part, so this finishes even when every worker is busy. If any call throws, so does
  // this one, once all have ended.
  void ParallelFor(size_t count, size_t width, absl::FunctionRef<void(size_t)> body);

 private:
  void Work();

  const size_t queue_limit_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

// Runs a task on its own thread, at an interval and whenever it is woken. Thread-safe.
class Periodic {
 public:
  Periodic(std::chrono::milliseconds interval, std::function<void()> task);
  ~Periodic();

  void Wake();

 private:
  Mutex mutex_;
  std::condition_variable changed_;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace sparsekv
