#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace sparsekv {

// One line on standard error that is redrawn in place, and erased at the end. It draws nothing
// unless that is a terminal.
class ProgressBar {
 public:
  // With a `total` of 0 it shows only the count.
  ProgressBar(std::string label, std::string unit, uint64_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // `done` is out of the total, and `count` is in the unit.
  void Update(uint64_t done, uint64_t count);
  // For work whose total is not a count. A share of 0 shows only the count.
  void UpdateShare(double share, uint64_t count);

 private:
  using Clock = std::chrono::steady_clock;

  const std::string label_;
  const std::string unit_;
  uint64_t total_;
  const bool visible_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_;
};

}  // namespace sparsekv
