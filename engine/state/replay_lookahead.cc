#include "engine/state/replay_lookahead.h"

#include <absl/cleanup/cleanup.h>

#include <future>

#include "table/prefetcher.h"

namespace sparsekv {
namespace {

// The lookahead stays this far ahead at most, as a share of the rows' memory. The prefetcher holds
// a quarter, and a row may be larger than its gradient in the log.
constexpr size_t kMemoryPerByteAhead = 32;
constexpr size_t kMostBytesAhead = 16 * kMiB;

}  // namespace

StatusOr<LogContents> ReplayWithLookahead(
    const Files& files, const Path& directory, uint64_t after, StoreState& state,
    absl::FunctionRef<Status(Receipt, const LogRecord&)> replay) {
  const uint64_t lead =
      std::min(state.tiers().pool().limit() / kMemoryPerByteAhead, kMostBytesAhead);
  Mutex mutex;
  std::condition_variable advanced;
  uint64_t replayed_bytes = 0;
  bool ended = false;

  Prefetcher prefetcher(state.tiers());
  uint64_t read_bytes = 0;
  const auto look_ahead = [&](Receipt, const LogRecord& record) {
    MutexLock lock(mutex);
    advanced.wait(lock, [&] { return ended || read_bytes <= replayed_bytes + lead; });
    if (ended) return absl::CancelledError("");
    const bool in_time = read_bytes > replayed_bytes;
    lock.unlock();
    read_bytes += record.bytes;
    for (const WriteOp& op : record.ops) {
      // An erase needs no rows in memory.
      if (!in_time || op.kind == WriteKind::kErase) continue;
      if (const VariablePtr variable = state.catalog().Find(op.variable))
        prefetcher.Add(variable->table, op.keys);
    }
    return OkStatus();
  };
  // The replay meets any error in the log too, and reports it.
  const std::future<void> reader = std::async(
      std::launch::async, [&] { ReadLog(files, directory, after, look_ahead).IgnoreError(); });
  const absl::Cleanup stop_reader = [&] {
    MutexLock lock(mutex);
    ended = true;
    advanced.notify_one();
    lock.unlock();
    reader.wait();
  };
  return ReadLog(files, directory, after, [&](Receipt place, const LogRecord& record) {
    RETURN_IF_ERROR(replay(place, record));
    const MutexLock lock(mutex);
    replayed_bytes += record.bytes;
    advanced.notify_one();
    return OkStatus();
  });
}

}  // namespace sparsekv
