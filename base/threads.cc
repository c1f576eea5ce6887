#include "base/threads.h"

#include <algorithm>
#include <memory>

namespace sparsekv {

ThreadPool::ThreadPool(size_t threads, size_t queue_limit) : queue_limit_(queue_limit) {
  for (size_t i = 0; i < threads; ++i) workers_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

bool ThreadPool::TrySubmit(std::function<void()> task) {
  {
    const MutexLock lock(mutex_);
    if (queue_.size() >= queue_limit_) return false;
    queue_.push_back(std::move(task));
  }
  changed_.notify_one();
  return true;
}

void ThreadPool::Work() {
  for (;;) {
    MutexLock lock(mutex_);
    changed_.wait(
        lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
  }
}

void ThreadPool::ParallelFor(size_t count, size_t width, absl::FunctionRef<void(size_t)> body) {
  struct Progress {
    Mutex mutex;
    std::condition_variable finished;
    size_t started ABSL_GUARDED_BY(mutex) = 0;
    size_t done ABSL_GUARDED_BY(mutex) = 0;
    std::exception_ptr thrown ABSL_GUARDED_BY(mutex);
  };
  // A worker may start its task after this call has returned. It then finds no item left, and never
  // calls the dangling `body`.
  const auto progress = std::make_shared<Progress>();
  const auto help = [progress, count, body] {
    MutexLock lock(progress->mutex);
    while (progress->started < count) {
      const size_t item = progress->started++;
      lock.unlock();
      try {
        body(item);
        lock.lock();
      } catch (...) {
        lock.lock();
        progress->thrown = std::current_exception();
      }
      if (++progress->done == count) progress->finished.notify_all();
    }
  };
  for (size_t i = 1; i < std::min({count, width, workers_.size() + 1}); ++i) TrySubmit(help);
  help();
  MutexLock lock(progress->mutex);
  progress->finished.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(progress->mutex) {
    return progress->done == count;
  });
  if (progress->thrown) std::rethrow_exception(progress->thrown);
}

Periodic::Periodic(std::chrono::milliseconds interval, std::function<void()> task)
    : thread_([this, interval, task = std::move(task)] {
        MutexLock lock(mutex_);
        for (;;) {
          changed_.wait_for(lock, interval, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
            return woken_ || stopping_;
          });
          if (stopping_) return;
          woken_ = false;
          lock.unlock();
          task();
          lock.lock();
        }
      }) {}

Periodic::~Periodic() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Periodic::Wake() {
  {
    const MutexLock lock(mutex_);
    woken_ = true;
  }
  changed_.notify_one();
}

}  // namespace sparsekv
