#include "tools/common/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "base/sizes.h"

namespace sparsekv {
namespace {

constexpr size_t kBarWidth = 20;
constexpr std::chrono::milliseconds kRedrawInterval{100};
constexpr std::string_view kEraseLine = "\r\x1b[K";

size_t TerminalWidth() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label, std::string unit, uint64_t total)
    : label_(std::move(label)),
      unit_(std::move(unit)),
      total_(total),
      visible_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (visible_) std::fwrite(kEraseLine.data(), 1, kEraseLine.size(), stderr);
}

void ProgressBar::Update(uint64_t done, uint64_t count) {
  if (!visible_ || Clock::now() - drawn_ < kRedrawInterval) return;
  drawn_ = Clock::now();
  std::string line = label_;
  if (total_ != 0) {
    const uint64_t percent = std::min<uint64_t>(100, 100 * done / total_);
    const size_t filled = percent * kBarWidth / 100;
    line += fmt::format(" [{}{}] {:3}%", std::string(filled, '#'),
                        std::string(kBarWidth - filled, '.'), percent);
  }
  const double seconds = std::max(std::chrono::duration<double>(drawn_ - start_).count(), 1e-3);
  line += fmt::format("  {} {}, {}/s", FormatCount(count), unit_,
                      FormatCount(static_cast<uint64_t>(static_cast<double>(count) / seconds)));
  fmt::print(stderr, "{}{}", kEraseLine, line.substr(0, TerminalWidth() - 1));
}

void ProgressBar::UpdateShare(double share, uint64_t count) {
  total_ = share > 0 ? 100 : 0;
  Update(static_cast<uint64_t>(100 * std::clamp(share, 0.0, 1.0)), count);
}

}  // namespace sparsekv
