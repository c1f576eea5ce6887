// Tables as they were at one instant, read while writes go on. There is no fork and no second
// copy: writers hand over the old value of each row that they reach first. Those values are the
// snapshot's backlog, until it has collected them.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>

#include "table/chunk_queue.h"
#include "table/table.h"

namespace sparsekv {

// Used by one thread, in the order of its methods. A store has one at a time until it has read
// the rows in memory.
class Snapshot {
 public:
  struct Member {
    std::shared_ptr<Table> table;
    uint32_t since = 0;  // Only rows changed in this epoch or later are read.
    uint64_t turn = 0;

    // Set by Cut.
    uint32_t epoch = 0;  // The last that the snapshot includes.
    KeyCount keys;
    bool spilled = false;
    bool knows_erasures = true;  // Whether `erased` is complete.
    std::vector<Key> erased;     // Keys erased in `since` or later, if it is not 0. May repeat.

    // Set by ReadDirtyRows.
    std::vector<Key> tombstones;
    std::vector<Key> masked;  // For a save: keys whose rows on disk are out of date.
    KeyCount seen;            // Rows met so far, also those too old for the sink.
  };

  enum class Use : uint8_t {
    kSave,           // All rows: ReadDirtyRows, then ReadCleanRows.
    kRecoveryPoint,  // The dirty rows, to go with a checkpoint of the disk.
  };

  // Takes some present rows of one member, in records of either size. An error ends the reading.
  using Sink = absl::FunctionRef<Status(size_t member, const Records& rows)>;

  // Holds eviction. Null if another snapshot is in the way for all of `patience`.
  static std::unique_ptr<Snapshot> Begin(Tiers& tiers, Use use, std::chrono::milliseconds patience);
  Snapshot(Tiers& tiers, Use use) : tiers_(tiers), use_(use) {}
  ~Snapshot();

  // Takes a turn, so call it as you would Table::TakeTurn. Cut must follow.
  void Add(std::shared_ptr<Table> table, uint32_t since = 0);
  // Waits for the writes with earlier turns, and fixes the instant.
  void Cut();
  // The disk stays as it was at the cut until this. It lets eviction go on.
  Status ReadDirtyRows(Sink sink);
  Status ReadCleanRows(Sink sink);
  // After the reading. Fails if it should have met each of the member's rows, and has not.
  Status CheckCount(size_t member) const;

  std::span<const Member> members() const { return members_; }

 private:
  using Clock = std::chrono::steady_clock;

  // These run on a thread of their own during ReadDirtyRows, so that a slow sink need not stop
  // them.
  Status CollectDirtyRows();
  Status CollectRecordSet(size_t member, RecordSetId records, Chunk& chunk);
  Status RelieveBacklog();
  Status CollectHandedOver(RecordSetId records, Chunk& chunk);
  void StartChunk(size_t member, RecordSetId records, Chunk& chunk) const;
  size_t RoomIn(const Chunk& chunk) const;
  // Passes on the rows that the sink should get, and empties the chunk.
  Status Emit(Chunk& chunk);
  void Sift(Chunk& chunk);
  Status PassToSink(Chunk& chunk);
  bool HoldsOthersUp(Clock::duration waited, size_t chunk_bytes) const;
  Status CheckBacklog();

  Status ReadDisk(size_t member, Sink sink);
  // Counts memory against the budget until the snapshot goes.
  void Charge(size_t bytes);
  void ResumeEviction();
  void LeaveMemory();

  Tiers& tiers_;
  const Use use_;
  bool in_memory_ = true;
  size_t charged_bytes_ = 0;
  std::vector<Member> members_;
  DiskTier::View view_;
  ChunkQueue queue_{tiers_.files_, tiers_.directory_};

  // The collecting thread's own.
  Chunk backlog_;  // RelieveBacklog's buffer.
  // A recovery point goes to the same disk as the queue's files, and so gains nothing by them.
  bool may_use_files_ = use_ == Use::kSave && tiers_.disk() != nullptr;
  bool using_files_ = false;
  Clock::time_point backlog_bearable_at_ = Clock::now();
};

// Fails unless a copy of a table has found as many rows as the table has.
Status CheckRowCount(KeyCount found, KeyCount expected);

}  // namespace sparsekv
