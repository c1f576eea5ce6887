// Reports the progress of recovering a data directory.
#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace sparsekv {

struct RecoveryProgress {
  // Rises whenever any work is done, and so tells a slow recovery from a stuck one.
  uint64_t advances = 0;
  // The fraction of the bytes that have been read. It stalls while a configure or a load is
  // replayed.
  double share_done = 0;
};

// Runs on the thread that opens the store, very often, so it must be quick.
using RecoveryCallback = std::function<void(RecoveryProgress)>;

// Adds up a recovery's work, tells the callback, and logs every few seconds. Used by one thread.
class RecoveryMeter {
 public:
  // `callback` may be null.
  RecoveryMeter(std::string directory, uint64_t total_bytes, RecoveryCallback callback)
      : directory_(std::move(directory)),
        total_bytes_(total_bytes),
        callback_(std::move(callback)) {}

  // `bytes` is 0 for work that the total does not include.
  void Advance(uint64_t bytes);
  void Finish() const;

 private:
  using Clock = std::chrono::steady_clock;

  const std::string directory_;
  const uint64_t total_bytes_;
  const RecoveryCallback callback_;
  const Clock::time_point started_at_ = Clock::now();
  Clock::time_point logged_at_ = started_at_;
  uint64_t advances_ = 0;
  uint64_t done_bytes_ = 0;
};

}  // namespace sparsekv
