// Reads tables as they were at one instant, the cut, while writes go on. There is no fork and no
// second copy. A write that reaches a row before the snapshot does hands over the row's old value.
// The old values that the snapshot has yet to collect are its backlog.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>

#include "table/chunk_queue.h"
#include "table/table.h"

namespace sparsekv {

// Used by one thread, which calls the methods in the order below. A store's next snapshot can begin
// only when this one has collected the rows in memory.
class Snapshot {
 public:
  // One table of the snapshot.
  struct Source {
    std::shared_ptr<Table> table;
    uint32_t since = 0;  // Only rows changed in this epoch or later are read.
    uint64_t turn = 0;

    // Set by Cut.
    uint32_t epoch = 0;  // The last epoch that the snapshot includes.
    KeyCount keys;
    bool spilled = false;
    bool knows_erasures = true;  // Whether `erased` is complete.
    // For an incremental save: the keys erased in epoch `since` or later. A key may appear twice.
    std::vector<Key> erased;

    // Set by ReadDirtyRows.
    std::vector<Key> tombstones;  // For a recovery point: erased keys that may still be on disk.
    std::vector<Key> masked;      // For a save: keys whose rows on disk are out of date.
    KeyCount seen;                // Rows read so far.
  };

  enum class Use : uint8_t {
    kSave,           // All rows: ReadDirtyRows, then ReadCleanRows.
    kRecoveryPoint,  // The dirty rows, to go with a checkpoint of the disk.
  };

  // Receives a chunk of present rows of the table sources()[source_index], in wide or narrow
  // records. An error ends the reading.
  using Sink = absl::FunctionRef<Status(size_t source_index, const Records& rows)>;

  // Returns null if another snapshot has not finished within `patience`.
  static std::unique_ptr<Snapshot> Begin(Tiers& tiers, Use use, std::chrono::milliseconds patience);
  Snapshot(Tiers& tiers, Use use) : tiers_(tiers), use_(use) {}
  ~Snapshot();

  // Returns false if a pass of eviction has not finished within `patience`. Then call it again.
  bool PauseEviction(std::chrono::milliseconds patience);
  // Takes a turn in the table, so the rules of Table::TakeTurn apply. Cut must follow.
  void Add(std::shared_ptr<Table> table, uint32_t since = 0);
  // Waits for the writes with earlier turns, and makes the cut.
  void Cut();
  // Resumes eviction, and reads the rows that were dirty at the cut. Until this call, the disk's
  // rows stay as they were at the cut.
  Status ReadDirtyRows(Sink sink);
  // For a save: reads all other rows, from the disk as it was at the cut.
  Status ReadCleanRows(Sink sink);
  // Call it after reading. If the snapshot had to read all of the table's rows, fails unless their
  // number matches the table's count.
  Status CheckCount(size_t source_index) const;

  std::span<const Source> sources() const { return sources_; }

 private:
  using Clock = std::chrono::steady_clock;

  // These run on the collector, a thread that ReadDirtyRows starts so that collecting can go on
  // while the sink is busy.
  Status CollectDirtyRows();
  Status CollectRecordSet(size_t source_index, RecordSetId records, Chunk& chunk);
  Status RelieveBacklog();
  Status CollectHandedOver(RecordSetId records, Chunk& chunk);
  void StartChunk(size_t source_index, RecordSetId records, Chunk& chunk) const;
  size_t RoomIn(const Chunk& chunk) const;
  // Filters the chunk, passes it to the sink, and empties it.
  Status Emit(Chunk& chunk);
  void FilterChunk(Chunk& chunk);
  Status PassToSink(Chunk& chunk);
  // Whether a slow sink is delaying writes, or another snapshot has waited too long for this one.
  bool HoldsOthersUp(Clock::duration waited, size_t chunk_bytes) const;
  // Fails once the backlog has stayed above its limit for kLongestWait.
  Status CheckBacklog();

  Status ReadDisk(size_t source_index, Sink sink);
  // Counts memory against the budget until the snapshot is destroyed.
  void Charge(size_t bytes);
  void ResumeEviction();
  // Stops the shards from handing rows over, and lets the next snapshot begin.
  void EndCapture();

  Tiers& tiers_;
  const Use use_;
  bool capturing_ = true;
  size_t charged_bytes_ = 0;
  std::vector<Source> sources_;
  DiskTier::View view_;
  ChunkQueue queue_{tiers_.files_, tiers_.directory_};

  // Only the collector uses the fields below.
  Chunk backlog_chunk_;  // RelieveBacklog's buffer.
  // Files would not speed up a recovery point, which is written to the same disk.
  bool may_use_files_ = use_ == Use::kSave && tiers_.disk() != nullptr;
  bool using_files_ = false;
  Clock::time_point backlog_last_within_limit_ = Clock::now();
};

// Fails unless a pass over a whole table, such as a save, found the expected numbers of keys.
Status CheckRowCount(KeyCount found, KeyCount expected);

}  // namespace sparsekv
