// Streams that stay open to the servers. A call on one costs less than an RPC of its own, and on
// the server's host it goes through a LocalChannel.
#pragma once

#include "base/threads.h"
#include "rpc/client/attempt.h"
#include "rpc/wire/eager_wait.h"

namespace sparsekv {

class Stream;

// A completion queue, and the streams that are bound to it. One thread at a time may use it.
class StreamSet {
 public:
  explicit StreamSet(bool share_memory);
  // Every attempt must be over.
  ~StreamSet();

  grpc::CompletionQueue& queue() { return queue_; }
  EagerWait& wait() { return wait_; }

  // Makes the call on an idle stream to its server, or on a new one. Returns null if the call must
  // go without. The attempt does not end at its deadline by itself, so cancel it then. If it fails
  // and the server has not refused it, it knows no reason; a plain attempt will find one.
  std::unique_ptr<Attempt> Start(Call& call, std::chrono::steady_clock::time_point deadline,
                                 void* tag);
  // Closes the streams that are old or long idle. Returns whether any is left.
  bool CloseStale();

 private:
  friend class StreamedAttempt;

  const bool share_memory_;
  grpc::CompletionQueue queue_;
  EagerWait wait_;
  std::chrono::steady_clock::time_point polled_at_ = std::chrono::steady_clock::now();
  std::vector<std::unique_ptr<Stream>> idle_;  // The one that was used last is last.
};

// Has a set for each thread that is making calls. Thread-safe. The connections must outlive it.
class StreamPool {
 public:
  explicit StreamPool(bool share_memory) : share_memory_(share_memory) {}

  std::unique_ptr<StreamSet> Take();
  void GiveBack(std::unique_ptr<StreamSet> set);

 private:
  void CloseStale();

  const bool share_memory_;
  Mutex mutex_;
  std::vector<std::unique_ptr<StreamSet>> idle_ ABSL_GUARDED_BY(mutex_);
  // An idle stream holds a thread of its server, and its shared memory even if that server has
  // died.
  Periodic closer_{std::chrono::seconds(1), [this] { CloseStale(); }};
};

}  // namespace sparsekv
