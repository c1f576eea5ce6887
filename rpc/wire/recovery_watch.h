// Lets a client wait for a recovering server: timeouts restart whenever the recovery makes
// progress.
#pragma once

#include <chrono>

#include "base/mutex.h"
#include "rpc/wire/recovery_report.h"

namespace sparsekv {

// What a client has heard of a server's recoveries. For a whole cluster, each field is the maximum
// over its servers.
struct RecoveryNews {
  // When a recovery last began, made progress or ended.
  std::chrono::steady_clock::time_point advanced_at;
  uint64_t recoveries = 0;  // How many have begun.
};

// Collects the recovery reports in one server's replies to all of a client's calls. Thread-safe.
class RecoveryWatch {
 public:
  // Also logs the progress now and then. `server` is the name to log.
  void NoteRecovering(const RecoveryReport& report, std::string_view server);
  void NoteServing();
  RecoveryNews news() const;

 private:
  mutable Mutex mutex_;
  RecoveryNews news_ ABSL_GUARDED_BY(mutex_);
  RecoveryReport latest_ ABSL_GUARDED_BY(mutex_);
  bool recovering_ ABSL_GUARDED_BY(mutex_) = false;
  std::chrono::steady_clock::time_point log_at_ ABSL_GUARDED_BY(mutex_);
};

// The deadline of one call or wait. Not thread-safe.
class RecoveryDeadline {
 public:
  using Clock = std::chrono::steady_clock;

  // After this many recoveries the deadline stops moving, so that a server in a crash loop cannot
  // hold a call for ever. A recovery that was already known when the wait began does not count.
  static constexpr uint64_t kMaxRecoveries = 3;

  // The timeout starts now. `known` is the news so far.
  RecoveryDeadline(std::chrono::milliseconds timeout, const RecoveryNews& known)
      : timeout_(timeout), known_recoveries_(known.recoveries) {}

  // Starts the timeout again if a recovery has advanced, and returns whether it did.
  bool Update(const RecoveryNews& news);

  Clock::time_point start() const { return start_; }
  Clock::time_point end() const { return start_ + timeout_; }
  bool saw_too_many_recoveries() const { return recoveries_ > kMaxRecoveries; }
  uint64_t recoveries() const { return recoveries_; }

 private:
  std::chrono::milliseconds timeout_;
  uint64_t known_recoveries_;
  uint64_t recoveries_ = 0;
  Clock::time_point start_ = Clock::now();
};

}  // namespace sparsekv
