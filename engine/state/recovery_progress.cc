#include "engine/state/recovery_progress.h"

#include <algorithm>

#include "base/logging.h"
#include "base/sizes.h"

namespace sparsekv {
namespace {

// The first line comes soon, so that whoever watches a slow start learns its cause.
constexpr std::chrono::seconds kFirstLogDelay{1};
constexpr std::chrono::seconds kLogInterval{5};

}  // namespace

void RecoveryMeter::Advance(uint64_t bytes) {
  done_bytes_ = std::min(done_bytes_ + bytes, total_bytes_);
  const double share =
      static_cast<double>(done_bytes_) / static_cast<double>(std::max<uint64_t>(total_bytes_, 1));
  if (callback_) callback_({++advances_, share});
  const Clock::time_point now = Clock::now();
  if (now - logged_at_ < (logged_at_ == started_at_ ? kFirstLogDelay : kLogInterval)) return;
  logged_at_ = now;
  LogMessage(LogLevel::kInfo, fmt::format("recovering {}: {:.0f}% of {}", directory_, 100 * share,
                                          FormatSize(total_bytes_)));
}

void RecoveryMeter::Finish() const {
  if (logged_at_ == started_at_) return;
  LogMessage(LogLevel::kInfo,
             fmt::format("recovered {} in {:.1f} s", directory_,
                         std::chrono::duration<double>(Clock::now() - started_at_).count()));
}

}  // namespace sparsekv
