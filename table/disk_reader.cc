#include "table/disk_reader.h"

#include <absl/cleanup/cleanup.h>
#include <rocksdb/db.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>

#include "base/interrupt.h"
#include "table/disk_key.h"

namespace sparsekv {
namespace {

constexpr size_t kQueueDepth = 32;
// RocksDB splits a larger MultiGet into pieces of this size.
constexpr size_t kMostKeysPerPiece = 32;
constexpr size_t kFewestKeysPerPiece = 4;
// After a read that waited for the device, this many more use all threads.
constexpr int kReadsAfterWait = 8;
// The memory tier caches rows, so RocksDB's cache is for indexes and filters. But a read that keeps
// data blocks out of the cache cannot put a missing index into it either, so a few reads may.
constexpr uint64_t kPiecesPerCacheFill = 16;

int64_t TimesBlocked() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

Status ReadPiece(rocksdb::DB& db, DiskTable table, std::span<const HashedKey> order,
                 bool fill_cache, Records& out) {
  std::array<DiskKey, kMostKeysPerPiece> keys;
  std::array<rocksdb::Slice, kMostKeysPerPiece> slices;
  std::array<rocksdb::PinnableSlice, kMostKeysPerPiece> values;
  std::array<rocksdb::Status, kMostKeysPerPiece> statuses;
  for (size_t i = 0; i < order.size(); ++i) {
    keys[i] = DiskKey(table.id, order[i].hash);
    slices[i] = keys[i].bytes();
  }
  rocksdb::ReadOptions options;
  options.fill_cache = fill_cache;
  db.MultiGet(options, db.DefaultColumnFamily(), order.size(), slices.data(), values.data(),
              statuses.data(), /*sorted_input=*/true);
  for (size_t i = 0; i < order.size(); ++i) {
    Row& row = out[order[i].index];
    row.flags = Row::kAbsent;
    if (statuses[i].IsNotFound()) continue;
    RETURN_IF_ERROR(FromRocksDb(statuses[i]));
    RETURN_IF_ERROR(CopyStoredRow(values[i].ToStringView(), table.sizes, row));
  }
  return OkStatus();
}

}  // namespace

Status CopyStoredRow(std::string_view value, RecordSizes sizes, Row& out) {
  CopyRecord(out, sizes.full_bytes, value.data(), value.size());
  out.flags &= Row::kShortKinds;
  if (value.size() == sizes.BytesOf(out)) return OkStatus();
  return DataLoss("a row on disk has {} bytes, not {}", value.size(), sizes.BytesOf(out));
}

Status DiskReader::Read(rocksdb::DB& db, DiskTable table, std::span<const Key> keys, Records& out) {
  RETURN_IF_ERROR(CheckInterrupt());
  out.Resize(keys.size());
  const auto order = SortByHash(keys.size(), [&](size_t i) { return keys[i]; });
  const size_t piece_keys =
      std::clamp(DivideRoundingUp(keys.size(), Width()), kFewestKeysPerPiece, kMostKeysPerPiece);
  NoteReadsInFlight(1, keys.size());
  const absl::Cleanup ended = [&] { NoteReadsInFlight(-1, 0); };
  return InParallel(DivideRoundingUp(keys.size(), piece_keys), [&](size_t piece) {
    const auto rest = std::span(order).subspan(piece * piece_keys);
    const auto own = rest.first(std::min(rest.size(), piece_keys));
    const int64_t blocked_before = piece == 0 ? TimesBlocked() : 0;
    RETURN_IF_ERROR(ReadPiece(db, table, own, pieces_read_++ % kPiecesPerCacheFill == 0, out));
    if (piece == 0) {
      const bool waited = TimesBlocked() - blocked_before > std::ssize(own) / 8;
      device_waits_ = waited ? kReadsAfterWait : std::max(device_waits_ - 1, 0);
    }
    return OkStatus();
  });
}

// Reads from the page cache never wait, so threads beyond one for each core only cost time.
size_t DiskReader::Width() const {
  static const size_t cores = std::max(std::thread::hardware_concurrency(), 2U);
  return device_waits_ > 0 ? kQueueDepth : std::min(cores, kQueueDepth);
}

Status DiskReader::InParallel(size_t count, absl::FunctionRef<Status(size_t)> task) {
  if (count <= 1) return count == 0 ? OkStatus() : task(0);
  std::call_once(threads_started_, [&] { threads_.emplace(kQueueDepth - 1, kQueueDepth); });
  std::vector<Status> results(count);
  std::atomic<bool> failed = false;
  threads_->ParallelFor(count, Width(), [&](size_t i) {
    if (!failed) results[i] = task(i);
    if (!results[i].ok()) failed = true;
  });
  for (const Status& result : results) RETURN_IF_ERROR(result);
  return OkStatus();
}

void DiskReader::NoteReadsInFlight(int change, size_t keys) {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (in_flight_ > 0) reads_.time += now - last_change_;
  last_change_ = now;
  in_flight_ += change;
  reads_.keys += keys;
}

DiskReads DiskReader::reads() const {
  const MutexLock lock(mutex_);
  return reads_;
}

}  // namespace sparsekv
