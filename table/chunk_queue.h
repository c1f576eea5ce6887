// Carries a snapshot's rows from the thread that collects them to the thread that writes them.
//
// Normally the collector waits until the writer takes each chunk. When that holds up training, the
// collector can instead leave chunks in files, which the writer reads at its own pace.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <optional>

#include "base/files.h"
#include "base/mutex.h"
#include "table/row.h"

namespace sparsekv {

struct Chunk {
  size_t source_index = 0;  // The rows' table, as an index into Snapshot::sources().
  Records rows{sizeof(Row)};
};

// One thread may be the collector, and another the writer.
class ChunkQueue {
 public:
  ChunkQueue(Files files, Path directory)
      : files_(std::move(files)), directory_(std::move(directory)) {}
  // Removes the files that were not taken.
  ~ChunkQueue();

  // For the collector. Offer returns true once the writer has taken the rows, leaving a used chunk
  // in their place, and false if `patience` runs out first. Offer and LeaveInFile fail once the
  // writer has given up.
  StatusOr<bool> Offer(Chunk& chunk, std::chrono::milliseconds patience);
  Status LeaveInFile(const Chunk& chunk);
  void EndCollecting();

  // For the writer. Take returns false once the collector has ended and no chunk is left.
  StatusOr<bool> Take(Chunk& chunk);
  void GiveUp();

 private:
  struct ChunkFile {
    Path path;
    size_t source_index;
    size_t record_bytes;
    size_t records;
    uint64_t checksum;
  };

  Status ReadBack(const ChunkFile& file, Chunk& chunk) const;

  const Files files_;
  const Path directory_;

  Mutex mutex_;
  std::condition_variable changed_;
  Chunk* offered_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::deque<ChunkFile> in_files_ ABSL_GUARDED_BY(mutex_);
  bool collecting_ ABSL_GUARDED_BY(mutex_) = true;
  bool given_up_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sparsekv
