#include "table/snapshot.h"

#include <algorithm>

namespace sparsekv {
namespace {

// The most that one call of a sink gets.
constexpr size_t kChunkBytes = 16 * kMiB;
// What one hold of a shard's lock walks.
constexpr size_t kWalkBytes = 64 * kKiB;

size_t RoomIn(const Records& rows) { return kChunkBytes / rows.record_bytes() - rows.size(); }

}  // namespace

std::unique_ptr<Snapshot> Snapshot::Begin(Tiers& tiers, Use use,
                                          std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::unique_lock lock(tiers.mutex_);
  if (!tiers.changed_.wait_until(lock, deadline, [&] { return !tiers.has_snapshot_; }))
    return nullptr;
  tiers.has_snapshot_ = tiers.eviction_held_ = true;
  const bool still = tiers.changed_.wait_until(lock, deadline, [&] { return !tiers.evicting_; });
  lock.unlock();
  auto snapshot = std::make_unique<Snapshot>(tiers, use);
  return still ? std::move(snapshot) : nullptr;
}

Snapshot::~Snapshot() {
  LeaveMemory();
  tiers_.pool().Refund(charged_bytes_);
}

void Snapshot::Add(std::shared_ptr<Table> table, uint32_t since) {
  const uint64_t turn = table->TakeTurn();
  members_.push_back({.table = std::move(table), .since = since, .turn = turn});
}

void Snapshot::Cut() {
  for (Member& member : members_) {
    member.spilled = member.table->spilled();
    for (const auto& shard : member.table->shards()) {
      shard->turnstile.Enter(member.turn);
      {
        const std::lock_guard lock(shard->mutex);
        const ShardCut cut = shard->Cut(member.since, tiers_.backlog_bytes_,
                                        use_ == Use::kSave ? &member.erased : nullptr);
        member.epoch = cut.epoch;
        member.keys += cut.keys;
        member.knows_erasures &= cut.knows_erasures;
      }
      shard->turnstile.Leave();
    }
  }
  if (use_ == Use::kSave && tiers_.disk() != nullptr) view_ = tiers_.disk()->FixView();
}

Status Snapshot::ReadDirtyRows(Sink sink) {
  ResumeEviction();
  for (size_t member = 0; member < members_.size(); ++member) {
    for (const LaneId lane : members_[member].table->lanes())
      RETURN_IF_ERROR(ReadLane(member, lane, sink));
  }
  LeaveMemory();
  return OkStatus();
}

Status Snapshot::ReadLane(size_t member, LaneId lane, Sink sink) {
  const Table& table = *members_[member].table;
  Records rows(table.record_bytes(lane));
  rows.Reserve(std::min(RoomIn(rows), table.stats().records));
  for (const auto& shard : table.shards()) {
    for (bool more = true; more;) {
      shard->mutex.GiveWay();
      {
        const std::lock_guard lock(shard->mutex);
        more = shard->lane(lane).Walk(std::min(RoomIn(rows), kWalkBytes / rows.record_bytes() + 1),
                                      rows);
      }
      if (RoomIn(rows) == 0) RETURN_IF_ERROR(Emit(member, rows, sink));
      RETURN_IF_ERROR(RelieveBacklog(sink));
    }
    // A part of a save is best read by few servers, so let a large one end with its shard.
    if (rows.bytes() > kChunkBytes / 4) RETURN_IF_ERROR(Emit(member, rows, sink));
  }
  RETURN_IF_ERROR(CollectHandedOver(member, lane, rows, sink));
  return Emit(member, rows, sink);
}

// Empties the lane that holds most, while the backlog is large enough to fill a chunk.
Status Snapshot::RelieveBacklog(Sink sink) {
  while (tiers_.backlog_bytes_ > kChunkBytes / 2) {
    std::tuple<size_t, size_t, LaneId> largest;
    for (size_t member = 0; member < members_.size(); ++member) {
      for (const LaneId lane : members_[member].table->lanes()) {
        size_t bytes = 0;
        for (const auto& shard : members_[member].table->shards()) {
          const std::lock_guard lock(shard->mutex);
          bytes += shard->lane(lane).handed_over_bytes();
        }
        largest = std::max(largest, {bytes, member, lane});
      }
    }
    const auto [bytes, member, lane] = largest;
    const size_t record_bytes = members_[member].table->record_bytes(lane);
    if (backlog_.record_bytes() != record_bytes) backlog_ = Records(record_bytes);
    backlog_.Reserve(RoomIn(backlog_));
    RETURN_IF_ERROR(CollectHandedOver(member, lane, backlog_, sink));
    RETURN_IF_ERROR(Emit(member, backlog_, sink));
  }
  return OkStatus();
}

Status Snapshot::CollectHandedOver(size_t member, LaneId lane, Records& rows, Sink sink) {
  const auto shards = members_[member].table->shards();
  const size_t kept_bytes = 4 * kChunkBytes / members_.size() / shards.size();
  for (const auto& shard : shards) {
    for (;;) {
      {
        const std::lock_guard lock(shard->mutex);
        shard->lane(lane).TakeHandedOver(RoomIn(rows), kept_bytes, rows);
      }
      if (RoomIn(rows) != 0) break;
      tiers_.NotifyAll();
      RETURN_IF_ERROR(Emit(member, rows, sink));
    }
  }
  tiers_.NotifyAll();
  return OkStatus();
}

// Only a table that has spilled has tombstones, or rows on disk to mask.
Status Snapshot::Emit(size_t member, Records& rows, Sink sink) {
  if (Member& source = members_[member]; source.spilled) {
    const size_t keys_before = source.masked.capacity() + source.tombstones.capacity();
    size_t kept = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      const Key key = rows[i].key;
      if (use_ == Use::kSave) source.masked.push_back(key);
      if (rows[i].present()) {
        if (kept++ != i) std::memcpy(&rows[kept - 1], &rows[i], rows.record_bytes());
      } else if (use_ == Use::kRecoveryPoint) {
        source.tombstones.push_back(key);
      }
    }
    rows.Resize(kept);
    const size_t grown =
        (source.masked.capacity() + source.tombstones.capacity() - keys_before) * sizeof(Key);
    charged_bytes_ += grown;
    tiers_.pool().Charge(grown);
    tiers_.NoteGrowth();
  }
  const Status status = rows.empty() ? OkStatus() : sink(member, rows);
  rows.Resize(0);
  return status;
}

Status Snapshot::ReadCleanRows(Sink sink) {
  for (size_t member = 0; member < members_.size(); ++member) {
    if (members_[member].spilled) RETURN_IF_ERROR(ReadDisk(member, sink));
  }
  return OkStatus();
}

Status Snapshot::ReadDisk(size_t member, Sink sink) {
  Member& source = members_[member];
  // In the disk's order, so that one pass over both finds the matches.
  std::vector<uint64_t>& masked = source.masked;
  std::transform(masked.begin(), masked.end(), masked.begin(), HashKey);
  std::sort(masked.begin(), masked.end());
  size_t next = 0;

  std::array chunks{Records(source.table->record_bytes(kWide)),
                    Records(source.table->record_bytes(kNarrow))};
  for (const LaneId lane : source.table->lanes())
    chunks[lane].Reserve(
        std::min<size_t>(RoomIn(chunks[lane]), source.keys.rows + source.keys.waiting));
  Status sunk;
  RETURN_IF_ERROR(tiers_.disk()->Scan(source.table->on_disk(), 0, view_, [&](const Row& row) {
    const uint64_t hash = HashKey(row.key);
    while (next < masked.size() && masked[next] < hash) ++next;
    if (row.epoch < source.since || (next < masked.size() && masked[next] == hash)) return true;
    Records& rows = chunks[row.full() ? kWide : kNarrow];
    rows.Append(&row);
    if (RoomIn(rows) != 0) return true;
    sunk = sink(member, rows);
    rows.Resize(0);
    return sunk.ok();
  }));
  RETURN_IF_ERROR(sunk);
  for (const Records& rows : chunks) {
    if (!rows.empty()) RETURN_IF_ERROR(sink(member, rows));
  }
  return OkStatus();
}

void Snapshot::ResumeEviction() {
  const std::lock_guard lock(tiers_.mutex_);
  tiers_.eviction_held_ = false;
  tiers_.changed_.notify_all();
}

void Snapshot::LeaveMemory() {
  if (!std::exchange(in_memory_, false)) return;
  backlog_ = Records(sizeof(Row));
  for (const Member& member : members_) {
    for (const auto& shard : member.table->shards()) {
      const std::lock_guard lock(shard->mutex);
      for (const LaneId lane : kLanes) shard->lane(lane).EndCapture();
    }
  }
  const std::lock_guard lock(tiers_.mutex_);
  tiers_.has_snapshot_ = tiers_.eviction_held_ = false;
  tiers_.changed_.notify_all();
}

}  // namespace sparsekv
