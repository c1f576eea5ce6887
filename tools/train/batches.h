// The way of examples from the files to the threads that train on them.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <random>
#include <span>
#include <thread>

#include "base/mutex.h"
#include "formats/examples/examples.h"

namespace sparsekv {

using Batch = std::span<const Example>;

// Hands examples on in random order, holding a bounded number back.
class ShuffleBuffer {
 public:
  using Sink = absl::FunctionRef<Status(Example&)>;

  ShuffleBuffer(size_t capacity, uint64_t seed) : capacity_(capacity), random_(seed) {}

  Status Add(Example& example, Sink sink);
  Status Drain(Sink sink);

 private:
  size_t capacity_;
  std::mt19937_64 random_;
  std::vector<Example> held_;
  size_t features_ = 0;
};

// Collects examples, and calls `use` on each full batch and on the last.
class Batcher {
 public:
  Batcher(size_t size, std::function<Status(Batch)> use) : batch_(size), use_(std::move(use)) {}

  Status Add(Example& example);
  Status Flush();

 private:
  std::vector<Example> batch_;
  size_t filled_ = 0;
  std::function<Status(Batch)> use_;
};

// Threads that take batches from one feeding thread. With a count of 1, that thread does the work.
class BatchWorkers {
 public:
  // Each worker calls `done` as it ends, with the first error of any worker's.
  BatchWorkers(size_t count, std::function<Status(size_t worker, Batch)> work,
               std::function<Status(const Status&)> done);
  ~BatchWorkers() { Finish(absl::CancelledError("stopped early")).IgnoreError(); }

  // Waits while the workers are behind. Fails once one of them has.
  Status Add(Batch batch);
  // Waits for the workers. With an error, they skip the batches that are left.
  Status Finish(const Status& feeding);

 private:
  void Work(size_t worker);

  const std::function<Status(size_t, Batch)> work_;
  const std::function<Status(const Status&)> done_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::vector<Example>> queue_;   // Guarded by mutex_.
  std::vector<std::vector<Example>> spent_;  // For their memory. Guarded by mutex_.
  bool finished_ = false;                    // Guarded by mutex_.
  Status failure_;                           // Guarded by mutex_.
  std::vector<std::thread> threads_;
};

}  // namespace sparsekv
