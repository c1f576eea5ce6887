#include "engine/copy/log_mirror.h"

#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/interrupt.h"
#include "engine/copy/row_check.h"
#include "engine/log/log_format.h"

namespace sparsekv {
namespace {

constexpr std::chrono::milliseconds kLongestLag{500};
constexpr std::chrono::milliseconds kArrivalPrecision{50};
// While it lags, a backup applies this many bytes for each one that it acknowledges.
constexpr uint64_t kCatchUpRatio = 4;
// Beyond this, the backup takes no more records until it has applied some.
constexpr uint64_t kMostUnappliedBytes = 16 * kGiB;
constexpr size_t kBytesPerRead = kMiB;

}  // namespace

LogMirror::LogMirror(DataDirectory& directory, std::function<void()> on_progress)
    : directory_(directory),
      on_progress_(std::move(on_progress)),
      progress_([this](uint64_t) {
        on_progress_();
        return stopping_ ? absl::CancelledError("the backup is stopping") : OkStatus();
      }),
      tail_(std::in_place, directory.log(), directory.log().last_position()),
      thread_([this] {
        const Status ended = CatchBadJson([this] { return ApplyUntilStopped(); });
        const MutexLock lock(mutex_);
        failure_ = ended;
        changed_.notify_all();
      }) {}

void LogMirror::Stop() {
  if (stopping_.exchange(true)) return;
  tail_->Stop();
  thread_.join();
  tail_.reset();
}

StatusOr<uint64_t> LogMirror::Append(const RecordBatch& batch, bool sync) {
  Log& log = directory_.log();
  if (batch.bytes.empty() || batch.first.position != log.last_position() + 1) {
    return InvalidArgument("record {} cannot follow record {}", batch.first.position,
                           log.last_position());
  }
  const auto skip = [](Receipt, const LogRecord&) { return OkStatus(); };
  ASSIGN_OR_RETURN(const uint64_t last, batch.ForEach(RecordBatch::Check::kEverything, skip));
  RETURN_IF_ERROR(AppendWith(batch.bytes.size(), [&] { return log.Append(batch, last); }));
  if (sync) RETURN_IF_ERROR(log.Sync(last));
  return last;
}

StatusOr<uint64_t> LogMirror::Append(uint64_t run, const EncodedRecord& record) {
  Log& log = directory_.log();
  const Receipt place{run, log.last_position() + 1};
  RETURN_IF_ERROR(
      AppendWith(sizeof(RecordHeader) + record.bytes(), [&] { return log.Append(place, record); }));
  return place.position;
}

Status LogMirror::AppendWith(uint64_t bytes, absl::FunctionRef<Status()> append) {
  RETURN_IF_ERROR(failure());
  Status appended;
  // Holding mutex_ keeps the thread from counting these bytes as applied before they are counted
  // here.
  directory_.state().commit_order().WithCommitsPaused([&] {
    const MutexLock lock(mutex_);
    appended = append();
    if (!appended.ok()) return;
    appended_bytes_ += bytes;
    directory_.unapplied_bytes() = appended_bytes_ - applied_bytes_;
    const Clock::time_point now = Clock::now();
    if (arrivals_.empty() || now > arrivals_.back().second + kArrivalPrecision)
      arrivals_.emplace_back(0, now);
    arrivals_.back().first = appended_bytes_;
  });
  return appended;
}

bool LogMirror::Lags() const {
  return !arrivals_.empty() && Clock::now() > arrivals_.front().second + kLongestLag;
}

std::chrono::duration<double> LogMirror::lag() const {
  const MutexLock lock(mutex_);
  return arrivals_.empty() ? Clock::duration() : Clock::now() - arrivals_.front().second;
}

bool LogMirror::lagging() const {
  const MutexLock lock(mutex_);
  return Lags();
}

void LogMirror::Pace(uint64_t bytes, bool primary_waits) {
  MutexLock lock(mutex_);
  const uint64_t enough = applied_bytes_ + kCatchUpRatio * bytes;
  changed_.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!failure_.ok()) return true;
    if (appended_bytes_ - applied_bytes_ > kMostUnappliedBytes) return false;
    return !primary_waits || building_ || applied_bytes_ >= enough || !Lags();
  });
}

Status LogMirror::Drain() {
  const auto done = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !failure_.ok() || applied_bytes_ == appended_bytes_;
  };
  for (;;) {
    {
      MutexLock lock(mutex_);
      if (changed_.wait_for(lock, kInterruptInterval, done)) return failure_;
    }
    RETURN_IF_ERROR(CheckInterrupt());
  }
}

Status LogMirror::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

Status LogMirror::ApplyUntilStopped() {
  const auto apply = std::bind_front(&LogMirror::Apply, this);
  for (;;) {
    if (stopping_) return progress_(0);
    if (!tail_->AwaitRecord(std::chrono::minutes(1))) continue;
    ASSIGN_OR_RETURN(const LogTail::Records records, tail_->Read(kBytesPerRead));
    RETURN_IF_ERROR(records.batch.ForEach(RecordBatch::Check::kEverything, apply).status());
  }
}

Status LogMirror::Apply(Receipt place, const LogRecord& record) {
  RETURN_IF_ERROR(progress_(0));
  if (record.catalog_change.empty()) {
    // It must not wait for room in the log, which only applying its records can make.
    RETURN_IF_ERROR(
        directory_.state().Replay(place, record, directory_.files(), directory_.root(), progress_));
  } else {
    RETURN_IF_ERROR(ApplyChange(place, record));
  }
  const MutexLock lock(mutex_);
  applied_bytes_ += record.bytes;
  directory_.unapplied_bytes() = appended_bytes_ - applied_bytes_;
  while (!arrivals_.empty() && arrivals_.front().first <= applied_bytes_) arrivals_.pop_front();
  changed_.notify_all();
  return OkStatus();
}

Status LogMirror::ApplyChange(Receipt place, const LogRecord& record) {
  ASSIGN_OR_RETURN(const Json change, ParseJson(record.catalog_change));
  const std::string note = change.value("note", "");
  if (note == "check") RETURN_IF_ERROR(CompareRows(directory_.state(), change, record));
  const bool replaces = std::ranges::any_of(EditsOfChange(change), [](const Json& edit) {
    return edit.contains("load") || edit.contains("configure") || edit.contains("drop");
  });
  const auto set_building = [this](bool building) {
    const MutexLock lock(mutex_);
    building_ = building;
    changed_.notify_all();
  };
  set_building(replaces);
  const absl::Cleanup built = [&] { set_building(false); };
  RETURN_IF_ERROR(
      directory_.state().Replay(place, record, directory_.files(), directory_.root(), progress_));
  if (replaces) directory_.RequestRecoveryPoint();
  if (note == "removed") RemoveFolder(change.at("folder"));
  return OkStatus();
}

void LogMirror::RemoveFolder(const std::string& folder) {
  if (!IsLoad(folder)) return;
  const StatusOr<std::vector<std::string>> names =
      directory_.files().List(directory_.root() / folder);
  const auto is_part = [](const std::string& name) { return name != kPreparedFile; };
  if (names.ok()) directory_.RemoveReplayParts(folder, std::ranges::any_of(*names, is_part));
}

}  // namespace sparsekv
