// Shows the progress of one pass over the training files.
#pragma once

#include "tools/common/progress_bar.h"

namespace sparsekv {

// On a terminal it is a bar. In a log, as under `launch` or a scheduler, it is a line now and then,
// and nothing for a short pass.
class PassProgress {
 public:
  PassProgress(const std::string& label, uint64_t total);

  // As ProgressBar::Update. It is cheap enough to call for each example.
  void Update(uint64_t done, uint64_t examples) {
    if (examples >= next_look_) Show(done, examples);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Show(uint64_t done, uint64_t examples);

  ProgressBar bar_;
  const std::string label_;
  const uint64_t total_;
  uint64_t next_look_ = 0;
  // What the last line said, and when.
  uint64_t logged_percent_ = 0;
  uint64_t logged_examples_ = 0;
  Clock::time_point logged_ = Clock::now();
};

}  // namespace sparsekv
