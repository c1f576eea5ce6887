// Carries examples from the files to the training threads: shuffles them, batches them, and hands
// the batches out.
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

// Passes examples to a sink in random order. It holds up to `capacity` of them back; once it is
// full, each new example replaces a random one, which goes to the sink.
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
  std::optional<size_t> next_;  // The index in `held_` of the example that leaves next.
};

// Collects examples, and calls `use` on each full batch. Flush passes on the last, partial batch.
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

// Worker threads that take batches from one feeding thread. With a `count` of 1 there are no
// workers: the feeding thread calls `work` itself, and `done` is never called.
class BatchWorkers {
 public:
  // Each worker thread calls `done` as it ends, with the first error so far, or OK.
  BatchWorkers(size_t count, std::function<Status(size_t worker, Batch)> work,
               std::function<Status(const Status&)> done);
  ~BatchWorkers() { Finish(absl::CancelledError("stopped early")).IgnoreError(); }

  // Queues a copy of the batch. Blocks while the queue is full, and fails once any worker has
  // failed.
  Status Add(Batch batch);
  // Waits for the workers to end. If `feeding` is an error, they skip the batches that are left.
  Status Finish(const Status& feeding);

 private:
  void Work(size_t worker);

  const std::function<Status(size_t, Batch)> work_;
  const std::function<Status(const Status&)> done_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::vector<Example>> queue_ ABSL_GUARDED_BY(mutex_);
  // Finished batches, kept so that Add can reuse their memory.
  std::vector<std::vector<Example>> spent_ ABSL_GUARDED_BY(mutex_);
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_;
};

}  // namespace sparsekv
