#include "rpc/wire/recovery_watch.h"

#include <utility>

#include "base/logging.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

// A recovery shorter than this is not logged.
constexpr std::chrono::seconds kFirstLogDelay{2};
constexpr std::chrono::seconds kLogInterval{10};

}  // namespace

void RecoveryWatch::NoteRecovering(const RecoveryReport& report, std::string_view server) {
  const Clock::time_point now = Clock::now();
  {
    const MutexLock lock(mutex_);
    const bool is_new = report.id != latest_.id;
    if (is_new) {
      ++news_.recoveries;
      recovering_ = true;
      log_at_ = now + kFirstLogDelay;
    }
    // Replies to different threads may come out of order.
    if (is_new || report.advances > latest_.advances) {
      latest_ = report;
      news_.advanced_at = now;
    }
    if (now < log_at_) return;
    log_at_ = now + kLogInterval;
  }
  // Only warnings and errors are shown by default, and without this line the program seems to hang.
  LogMessage(LogLevel::kWarning,
             fmt::format("waiting for {}, which is recovering: {}% done", server, report.percent));
}

void RecoveryWatch::NoteServing() {
  const MutexLock lock(mutex_);
  if (std::exchange(recovering_, false)) news_.advanced_at = Clock::now();
}

RecoveryNews RecoveryWatch::news() const {
  const MutexLock lock(mutex_);
  return news_;
}

bool RecoveryDeadline::Update(const RecoveryNews& news) {
  recoveries_ = news.recoveries - std::min(news.recoveries, known_recoveries_);
  if (saw_too_many_recoveries() || news.advanced_at <= start_) return false;
  start_ = news.advanced_at;
  return true;
}

}  // namespace sparsekv
