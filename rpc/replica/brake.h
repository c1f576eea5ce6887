// Slows a primary's writes while a new backup or a resize catches up. Under a load that keeps the
// primary busy, either would otherwise never finish.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "base/bytes.h"

namespace sparsekv {

// Thread-safe, but only one thread may call Adjust.
class Brake {
 public:
  // Writes pause for the same part of each period, so the effect does not depend on their number.
  void Wait() const {
    const std::chrono::milliseconds paused(std::max(paused_ms_.load(), least_ms_.load()));
    if (paused.count() != 0)
      std::this_thread::sleep_for(paused - Clock::now().time_since_epoch() % kPeriod);
  }

  // Call it often, with the bytes logged and the bytes sent to the slowest new backup since the
  // last call. Without such a backup, it lets go. It aims to log half as much as is sent.
  void Adjust(uint64_t logged, std::optional<uint64_t> sent) {
    const bool too_fast = sent && logged > std::max(*sent / 2, kHarmlessBytes);
    paused_ms_ = sent ? std::clamp(paused_ms_ + (too_fast ? 3 : -1), 0, kMostPausedMs) : 0;
  }

  // Pauses writes for at least this many quarters of the time, up to three.
  void SetLeast(int quarters) { least_ms_ = std::clamp(quarters, 0, 3) * kMostPausedMs / 3; }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kPeriod{20};
  static constexpr int kMostPausedMs = 15;
  static constexpr uint64_t kHarmlessBytes = kMiB;

  std::atomic<int> paused_ms_ = 0;
  std::atomic<int> least_ms_ = 0;
};

}  // namespace sparsekv
