// Shows the progress of a long command.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace sparsekv {

// One line on standard error that is redrawn in place, and erased by the destructor. It draws
// nothing unless standard error is a terminal.
class ProgressBar {
 public:
  // With a `total` of 0 there is no bar, only the count and its rate.
  ProgressBar(std::string label, std::string unit, uint64_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // `done` out of the total fills the bar. `count` is printed beside it, in the constructor's
  // `unit`.
  void Update(uint64_t done, uint64_t count);
  // Like Update, with the progress as a share from 0 to 1. A share of 0 shows only the count.
  void UpdateShare(double share, uint64_t count);
  bool visible() const { return visible_; }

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
