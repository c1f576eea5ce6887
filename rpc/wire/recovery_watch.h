// How a client waits for a recovering server: its timeouts count from the recovery's last advance.
#pragma once

#include <chrono>

#include "base/mutex.h"
#include "rpc/wire/recovery_report.h"

namespace sparsekv {

// What a client has heard of one server's recoveries. For several, each field is the greatest.
struct RecoveryNews {
  std::chrono::steady_clock::time_point advanced_at;  // A recovery's start and end count too.
  uint64_t recoveries = 0;
};

// Follows one server's answers to all of a client's calls. Thread-safe.
class RecoveryWatch {
 public:
  // It logs the progress now and then, under the server's name.
  void NoteRecovering(const RecoveryReport& report, std::string_view server);
  void NoteServing();
  RecoveryNews news() const;

 private:
  mutable Mutex mutex_;  // Guards the rest.
  RecoveryNews news_;
  RecoveryReport latest_;
  bool recovering_ = false;
  std::chrono::steady_clock::time_point log_at_;
};

// The deadline of one call or wait. Not thread-safe.
class RecoveryDeadline {
 public:
  using Clock = std::chrono::steady_clock;

  // So that a server that crashes again and again holds nobody for ever. A recovery that was
  // already known when the wait began does not count.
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
