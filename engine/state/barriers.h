// Makes calls wait while a cut is made, rows are rewritten, or a change is undecided.
#pragma once

#include <condition_variable>
#include <list>
#include <set>

#include "engine/log/retry_ledger.h"
#include "sparsekv/operations.h"

namespace sparsekv {

// The names of some variables. Without a value it stands for all, also those not yet created.
using Scope = std::optional<std::set<std::string, std::less<>>>;

// Thread-safe. It must outlive its barriers.
class Barriers {
 public:
  enum class Kind : uint8_t {
    kHold,  // Writes wait until it is lowered.
    // This server has agreed to a change, and does not know if it was decided. Other servers may
    // already have the new variables, so reads wait too. After a moment calls fail as Stale, which
    // makes their client find out the decision.
    kDoubt,
  };

  // The destructor lowers it.
  class Barrier {
   public:
    Barrier(Barriers& owner, Kind kind, Scope scope);
    Barrier(const Barrier&) = delete;
    Barrier& operator=(const Barrier&) = delete;
    ~Barrier();

    void LetThrough(Sequences writes);

   private:
    friend class Barriers;

    Barriers& owner_;
    const Kind kind_;
    const Scope scope_;
    const std::chrono::steady_clock::time_point raised_at_ = std::chrono::steady_clock::now();
    Sequences let_through_;  // Guarded by the owner's mutex.
  };

  bool BlocksWrite(const Origin& origin, std::span<const WriteOp> ops) const;
  Status AwaitWrite(const Origin& origin, std::span<const WriteOp> ops) const;
  // Waits while the variable is in doubt. Without a name, waits while any variable is.
  Status AwaitDecision(std::optional<std::string_view> name) const;

 private:
  using Test = absl::FunctionRef<bool(const Barrier&)>;

  static bool Stops(const Barrier& barrier, const Origin& origin, std::span<const WriteOp> ops);
  const Barrier* Find(Test stops) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status Await(Test stops, bool can_retry) const;

  // Lets calls skip the mutex while no barrier is up.
  std::atomic<bool> any_raised_ = false;
  mutable Mutex mutex_;  // It may be taken under the commit lock.
  mutable std::condition_variable changed_;
  mutable size_t waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  std::list<const Barrier*> raised_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
