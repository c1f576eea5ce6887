// Brings rows in from disk ahead of their use, and keeps them in memory meanwhile.
//
// It cannot tell when a trainer has finished with a batch. So it holds the latest prefetches, as
// many as fit in a quarter of the rows' memory, and releases the oldest to make room.
#pragma once

#include <deque>

#include "base/threads.h"
#include "table/table.h"

namespace sparsekv {

// Thread-safe. `tiers` must outlive it.
class Prefetcher {
 public:
  explicit Prefetcher(Tiers& tiers) : tiers_(tiers) {}
  ~Prefetcher();

  // Returns at once. It ignores the keys if too many are waiting already.
  void Add(const std::shared_ptr<Table>& table, std::span<const Key> keys);

 private:
  using Clock = std::chrono::steady_clock;

  // The memory for held rows is counted in this many portions, and a prefetch takes at least one.
  // That also keeps a row's count of pins well below its limit.
  static constexpr size_t kPortions = 16384;
  static constexpr size_t kThreads = 4;

  struct Held {
    std::weak_ptr<Table> table;
    KeyBatch batch;
    size_t portions;
    Clock::time_point since;
  };

  Status Fetch(const std::shared_ptr<Table>& table, std::vector<Key> keys);
  void TakePortions(size_t portions);
  // Unlocks meanwhile.
  void ReleaseOldest(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseOlderThan(Clock::duration age);

  Tiers& tiers_;
  std::atomic<size_t> waiting_keys_ = 0;
  std::atomic<bool> closing_ = false;

  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<Held> held_ ABSL_GUARDED_BY(mutex_);
  // Includes the prefetches that are being read or released.
  size_t portions_taken_ ABSL_GUARDED_BY(mutex_) = 0;

  std::optional<ThreadPool> workers_{std::in_place, kThreads, kPortions};
  // Once training stops, memory is given back to whatever needs it.
  Periodic expiry_{std::chrono::seconds(5), [this] { ReleaseOlderThan(std::chrono::minutes(1)); }};
};

}  // namespace sparsekv
