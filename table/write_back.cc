#include "table/write_back.h"

#include <algorithm>

#include "table/disk_key.h"

namespace sparsekv {
namespace {

// How many bytes of records to copy or remove each time that a shard's lock is taken.
constexpr size_t kBytesPerHold = 128 * kKiB;

size_t SizeOf(const ChosenRows& rows) { return rows.keys.size() * rows.table->record_bytes(); }

// Splits `chosen` into ranges of about equal size, one for each file.
std::vector<std::span<ChosenRows>> SplitIntoFiles(std::span<ChosenRows> chosen) {
  size_t all_bytes = 0;
  for (const ChosenRows& rows : chosen) all_bytes += SizeOf(rows);
  const size_t file_bytes = all_bytes / FilesPerRun(all_bytes);
  std::vector<std::span<ChosenRows>> files;
  for (auto first = chosen.begin(), end = first; first != chosen.end(); first = end) {
    for (size_t bytes = 0; end != chosen.end() && bytes < file_bytes; ++end) bytes += SizeOf(*end);
    files.emplace_back(first, end);
  }
  return files;
}

Status ForEachSlice(const ChosenRows& rows, absl::FunctionRef<Status(Entries)> use) {
  const size_t slice_keys = DivideRoundingUp(kBytesPerHold, rows.table->record_bytes());
  std::vector<Entry> entries;
  for (std::span rest = rows.keys; !rest.empty(); rest = rest.subspan(entries.size())) {
    entries.resize(std::min(slice_keys, rest.size()));
    for (uint32_t i = 0; i < entries.size(); ++i)
      entries[i] = {rest[i], static_cast<uint32_t>(HashKey(rest[i])), i};
    rows.shard->mutex.GiveWay();
    RETURN_IF_ERROR(use(entries));
  }
  return OkStatus();
}

Status Append(ChosenRows& rows, SortedFile& file) {
  std::vector<Key> sorted;
  sorted.reserve(rows.keys.size());
  for (const HashedKey& key : SortByHash(rows.keys.size(), [&](size_t i) { return rows.keys[i]; }))
    sorted.push_back(rows.keys[key.index]);
  // A row that was written during the sweep may have been chosen again.
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  rows.keys = std::move(sorted);

  const DiskTable table = rows.table->on_disk();
  Records copies(table.sizes.full_bytes);
  return ForEachSlice(rows, [&](Entries entries) {
    copies.Resize(entries.size());
    for (size_t i = 0; i < copies.size(); ++i) copies[i].flags = 0;
    {
      const WriterLock lock(rows.shard->mutex);
      rows.shard->CopyRecords(entries, copies);
    }
    // A row that has changed since it was chosen has lost its mark, and stays in memory.
    for (size_t i = 0; i < copies.size(); ++i) {
      if ((copies[i].flags & Row::kWriting) != 0) RETURN_IF_ERROR(file.Append(table, copies[i]));
    }
    return OkStatus();
  });
}

}  // namespace

Status WriteBack(std::vector<ChosenRows> chosen, DiskTier& disk) {
  std::erase_if(chosen, [](const ChosenRows& rows) { return rows.keys.empty(); });
  // Shards are ranges of hashes, so any one key of each gives their order on disk.
  std::ranges::sort(chosen, {}, [](const ChosenRows& rows) {
    return std::pair(rows.table->id(), HashKey(rows.keys[0]));
  });
  const std::vector<std::span<ChosenRows>> files = SplitIntoFiles(chosen);
  Status written = disk.AddRun(files.size(), [&](size_t i, SortedFile& file) {
    for (ChosenRows& rows : files[i]) RETURN_IF_ERROR(Append(rows, file));
    return OkStatus();
  });
  written.Update(disk.InParallel(files.size(), [&](size_t i) {
    for (const ChosenRows& rows : files[i]) {
      RETURN_IF_ERROR(ForEachSlice(rows, [&](Entries entries) {
        const WriterLock lock(rows.shard->mutex);
        rows.shard->FinishWriteBack(entries, written.ok());
        return OkStatus();
      }));
    }
    return OkStatus();
  }));
  return written;
}

}  // namespace sparsekv
