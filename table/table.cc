#include "table/table.h"

#include <absl/cleanup/cleanup.h>

namespace sparsekv {
namespace {

// The most keys that ReadInOrder reads before it releases the shards' locks, which bounds a
// writer's wait.
constexpr size_t kKeysPerSharedHold = 2048;

inline void CopyOut(const Row& row, uint32_t position, std::span<const Extract> extracts) {
  for (const Extract& extract : extracts) {
    CopyRow(extract.out + position * extract.bytes,
            reinterpret_cast<const std::byte*>(&row) + extract.offset, extract.bytes);
  }
}

void CopyOutNarrow(const Row& row, size_t record_bytes, uint32_t position,
                   std::span<const Extract> extracts) {
  for (const Extract& extract : extracts) {
    std::byte* out = extract.out + position * extract.bytes;
    const size_t offset = std::min(extract.offset, record_bytes);
    const size_t held = std::min(extract.bytes, record_bytes - offset);
    std::memcpy(out, reinterpret_cast<const std::byte*>(&row) + offset, held);
    std::memset(out + held, 0, extract.bytes - held);
  }
}

// Lookup's `Keys` for ReadInOrder: keys of any shard, in the caller's order. The shards must not
// change meanwhile.
struct UngroupedKeys {
  const Key* keys;
  const Routes* routes;
  const ShardView* views;

  Key key(size_t i) const { return keys[i]; }
  Probe probe(size_t i) const {
    const uint64_t hash = HashKey(keys[i]);
    return {&views[routes->OwnerOf(hash)], static_cast<uint32_t>(hash)};
  }
  static const ShardView& ViewOf(Probe probe) { return *probe.view; }
  static bool Holds(uint32_t number) { return number != kNoRow; }
};

// Everything on the way to CopyRow is inlined by force. Otherwise GCC may leave a loop outside
// CopyRunWithAvx2, and compile it without AVX2.
[[gnu::always_inline]] inline void CopyRun(UngroupedKeys keys, size_t count, size_t first_position,
                                           size_t row_bytes, std::span<const Extract> extracts,
                                           std::vector<uint32_t>& unknown, uint32_t* places) {
  Lookup lookup(keys, count);
  const auto run = [&](size_t prefetched_bytes, auto copy) __attribute__((always_inline)) {
    lookup.Run(prefetched_bytes,
               [=, &unknown](size_t i, uint32_t, const Row* row) __attribute__((always_inline)) {
                 if (row != nullptr && row->present()) [[likely]] {
                   copy(*row, first_position + i);
                 } else {
                   unknown.push_back(first_position + i);
                 }
               });
  };
  if (extracts.size() != 1 || extracts[0].offset != sizeof(Row) ||
      extracts[0].bytes % sizeof(float) != 0) {
    run(row_bytes, [=](const Row& row, size_t position) { CopyOut(row, position, extracts); });
  } else {
    WithCommonDim(extracts[0].bytes / sizeof(float), [&](auto dim) __attribute__((always_inline)) {
      const auto copy = [dim, out = extracts[0].out](
                            const Row& row, size_t position) __attribute__((always_inline)) {
        CopyRow(out + position * dim * sizeof(float), row.payload(), dim * sizeof(float));
      };
      // A constant size shortens the loop, which lets the CPU have more rows in flight.
      const size_t header_and_weights = sizeof(Row) + dim * sizeof(float);
      if (row_bytes == header_and_weights) return run(header_and_weights, copy);
      run(row_bytes, copy);
    });
  }
  if (places != nullptr) std::ranges::copy(lookup.numbers(), places + first_position);
}

#ifdef __x86_64__
[[gnu::target("avx2"), gnu::flatten]] void CopyRunWithAvx2(auto&&... arguments) {
  CopyRun(arguments...);
}
#endif

// AVX2 copies a row with half as many store instructions, so a core can have more rows in flight.
void CopyRunForThisCpu(auto&&... arguments) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return CopyRunWithAvx2(arguments...);
#endif
  CopyRun(arguments...);
}

}  // namespace

Table::Table(Tiers& tiers, TableId id, RecordSizes sizes, uint32_t epoch)
    : tiers_(tiers), id_(id), sizes_(sizes) {
  const uint32_t count = tiers.routes().owners();
  for (uint32_t i = 0; i < count; ++i) {
    shards_.push_back(
        std::make_unique<Shard>(tiers.pool(), sizes, static_cast<double>(i) / count, epoch));
  }
}

Table::~Table() {
  if (spilled() && tiers_.purging()) tiers_.disk()->Purge(id_);
}

template <typename Work>
void Table::ForEachGroup(const KeyBatch& batch, const Work& work) {
  std::vector<size_t> busy;
  for (size_t i = 0; i < batch.groups(); ++i) {
    if (batch.group(i).empty()) continue;
    if (shards_[i]->mutex.try_lock()) {
      const WriterLock lock(shards_[i]->mutex, std::adopt_lock);
      work(*shards_[i], batch.group(i));
    } else {
      busy.push_back(i);
    }
  }
  for (const size_t i : busy) {
    const WriterLock lock(shards_[i]->mutex);
    work(*shards_[i], batch.group(i));
  }
}

// Grouping by shard scatters the answers over the caller's array, which is slow for large rows. So
// while nothing is on disk and no shard is being changed, a read takes all the shards' locks in
// shared mode and goes in the caller's order. It releases them every so often, to let writers in.
size_t Table::ReadInOrder(std::span<const Key> keys, size_t row_bytes,
                          std::span<const Extract> extracts, std::vector<uint32_t>& unknown,
                          uint32_t* places) {
  if (keys.size() < shards_.size() || sizes_.has_short_rows()) return 0;
  const Routes& routes = tiers_.routes();
  const size_t keys_per_hold = std::clamp<size_t>(kMiB / row_bytes, 1, kKeysPerSharedHold);
  // The extra view is for keys that belong to other servers. They are not found there, and are left
  // for Read to refuse.
  std::vector<ShardView> views(shards_.size() + 1);
  std::vector<std::shared_lock<SpinningMutex>> locks;
  locks.reserve(shards_.size());
  size_t done = 0;
  for (; done < keys.size() && !spilled(); locks.clear()) {
    for (size_t i = 0; i < shards_.size(); ++i) {
      if (!locks.emplace_back(shards_[i]->mutex, std::try_to_lock) ||
          shards_[i]->records(kWide).size() == 0)
        return done;
      views[i] = shards_[i]->records(kWide).view();
    }
    views.back() = views.front();
    if (spilled()) break;
    for (const size_t end = std::min(done + keys_per_hold, keys.size()); done < end;) {
      const size_t count = std::min(end - done, Lookup<UngroupedKeys>::kMaxKeys);
      const size_t unknown_before = unknown.size();
      const UngroupedKeys run{&keys[done], &routes, views.data()};
      CopyRunForThisCpu(run, count, done, row_bytes, extracts, unknown, places);
      for (size_t i = unknown_before; i < unknown.size(); ++i) {
        if (routes.OwnerOf(HashKey(keys[unknown[i]])) == routes.owners()) return done;
      }
      done += count;
    }
  }
  return done;
}

Status Table::Read(std::span<const Key> keys, std::span<const Extract> extracts,
                   std::vector<uint32_t>& unknown, uint32_t* places) {
  // The write that follows will need the optimizer's state too, so prefetch whole records for it.
  size_t row_bytes = places != nullptr ? record_bytes() : sizeof(Row);
  for (const Extract& extract : extracts)
    row_bytes = std::max(row_bytes, extract.offset + extract.bytes);
  const TableId id = id_;
  const size_t unknown_before = unknown.size();
  const size_t first = ReadInOrder(keys, row_bytes, extracts, unknown, places);
  if (first == keys.size()) return OkStatus();

  ASSIGN_OR_RETURN(const KeyBatch batch, KeyBatch::Group(keys.subspan(first), tiers_.routes()));
  std::vector<Entry> cold;
  std::vector<Entry> not_wide;
  const auto read = [&](Shard& shard, Entries entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.mutex) {
    const bool on_disk = spilled();
    // Returns whether the row can be copied now. If not, adds the entry to `cold`, to be read from
    // disk, or to `unknown`.
    const auto triage = [=, &cold, &unknown](Entry entry, Row* row) {
      entry.position += first;
      if (row != nullptr && row->visible()) [[likely]] {
        // Updating the heat costs memory bandwidth, so skip it until the table has spilled.
        if (on_disk) row->Warm();
        return true;
      }
      if (on_disk && (row == nullptr || row->loading())) {
        cold.push_back(entry);
      } else {
        unknown.push_back(entry.position);
      }
      return false;
    };
    const RecordSet& narrow = shard.records(kNarrow);
    shard.records(kWide).Visit(entries, row_bytes,
                               [=, &not_wide, &narrow](size_t i, uint32_t number, Row* row) {
                                 if (places != nullptr)
                                   places[first + entries[i].position] = number;
                                 if (row == nullptr && narrow.size() != 0)
                                   return not_wide.push_back(entries[i]);
                                 if (triage(entries[i], row))
                                   CopyOut(*row, first + entries[i].position, extracts);
                               });
    narrow.Visit(not_wide, narrow.record_bytes(), [&](size_t i, uint32_t, Row* row) {
      if (triage(not_wide[i], row))
        CopyOutNarrow(*row, narrow.record_bytes(), first + not_wide[i].position, extracts);
    });
    not_wide.clear();
  };
  ForEachGroup(batch, read);
  for (size_t done = 0; done < cold.size(); done += keys_per_fetch()) {
    const size_t count = std::min(keys_per_fetch(), cold.size() - done);
    RETURN_IF_ERROR(ReadFromDisk(std::span(cold).subspan(done, count), extracts, unknown));
  }
  if (cold.empty() || id == id_) return OkStatus();
  unknown.resize(unknown_before);
  return Read(keys, extracts, unknown, places);
}

// These keys were not in memory a moment ago. So the disk has the version that each row had then,
// or a later one, and either is a valid answer.
Status Table::ReadFromDisk(Entries wanted, std::span<const Extract> extracts,
                           std::vector<uint32_t>& unknown) {
  std::vector<Key> keys(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) keys[i] = wanted[i].key;
  ASSIGN_OR_RETURN(KeyBatch batch, KeyBatch::Group(keys, tiers_.routes()));
  batch.MergeRepeats();
  const Entries distinct = batch.entries();
  keys.resize(distinct.size());
  for (size_t i = 0; i < distinct.size(); ++i) keys[i] = distinct[i].key;

  std::vector<Key> loading;
  const bool pinned = tiers_.HasRoom() && Pin(batch, PinFor::kRead, loading).ok();
  Records fetched(record_bytes());
  const Status status = Fetch(keys, pinned, fetched);
  if (pinned) Unpin(batch, batch.groups());
  RETURN_IF_ERROR(status);

  const auto deliver = [&](const Row& row, uint32_t position) {
    if (row.visible()) {
      CopyOut(row, position, extracts);
    } else {
      unknown.push_back(position);
    }
  };
  for (size_t i = 0; i < distinct.size(); ++i)
    deliver(fetched[i], wanted[distinct[i].position].position);
  for (const Repeat& repeat : batch.repeats())
    deliver(fetched[repeat.entry], wanted[repeat.position].position);
  return OkStatus();
}

Status Table::Hold(const KeyBatch& batch, PinFor purpose) {
  std::vector<Key> loading;
  RETURN_IF_ERROR(Pin(batch, purpose, loading));
  absl::Cleanup release = [&] { Release(batch); };
  Records fetched(record_bytes());
  for (std::span<const Key> rest = loading; !rest.empty();) {
    const size_t count = std::min(rest.size(), keys_per_fetch());
    RETURN_IF_ERROR(Fetch(rest.first(count), /*pinned=*/true, fetched));
    rest = rest.subspan(count);
  }
  std::move(release).Cancel();
  return OkStatus();
}

Status Table::Pin(const KeyBatch& batch, PinFor purpose, std::vector<Key>& loading) {
  return PinGroups(batch,
                   [&](Shard& shard, size_t group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.mutex) {
                     const uint8_t if_spilled = purpose == PinFor::kOverwrite ? 0 : Row::kLoading;
                     return shard.Pin(batch.group(group), spilled() ? if_spilled : Row::kAbsent,
                                      /*widen=*/purpose != PinFor::kRead, loading);
                   });
}

Status Table::PinHeaders(const KeyBatch& batch, std::vector<uint32_t>& loading) {
  return PinGroups(batch,
                   [&](Shard& shard, size_t group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.mutex) {
                     return shard.PinHeaders(batch.group(group), batch.start(group), loading);
                   });
}

Status Table::PinGroups(const KeyBatch& batch, absl::FunctionRef<bool(Shard&, size_t)> pin) {
  for (size_t i = 0; i < batch.groups(); ++i) {
    if (batch.group(i).empty()) continue;
    if (const WriterLock lock(shards_[i]->mutex); pin(*shards_[i], i)) continue;
    Unpin(batch, i);
    if (tiers_.disk() != nullptr)
      return ResourceExhausted(
          "the system has no memory for more rows, or too many calls hold one row");
    return ResourceExhausted(
        "the memory budget of {} MiB is full; raise it, or give the store a directory to spill to",
        tiers_.budget_bytes() / kMiB);
  }
  tiers_.NoteGrowth();
  return OkStatus();
}

void Table::Unpin(const KeyBatch& batch, size_t groups) {
  for (size_t i = 0; i < groups; ++i) {
    const WriterLock lock(shards_[i]->mutex);
    shards_[i]->Unpin(batch.group(i), spilled());
    shards_[i]->Trim();
  }
}

Status Table::Fetch(std::span<const Key> keys, bool pinned, Records& out) {
  disk_lookups_ += keys.size();
  RETURN_IF_ERROR(tiers_.disk()->Read(on_disk(), keys, out));
  if (!pinned) return OkStatus();
  ASSIGN_OR_RETURN(const KeyBatch batch, KeyBatch::Group(keys, tiers_.routes()));
  ForEachGroup(batch, [&](Shard& shard, Entries entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(
                          shard.mutex) { shard.Install(entries, out); });
  return OkStatus();
}

Status Table::Ingest(const Records& records) {
  spilled_ = true;
  RETURN_IF_ERROR(tiers_.disk()->Ingest(on_disk(), records));
  KeyCount added;
  for (size_t i = 0; i < records.size(); ++i) added.Add(records[i].row_kind(), 1);
  const WriterLock lock(shards_[0]->mutex);
  shards_[0]->AddKeys(added);
  return OkStatus();
}

void Table::MarkComplete() {
  may_return_ = true;
  if (spilled()) tiers_.disk()->EndIngesting();
}

void Table::ExpectRows(uint64_t rows) {
  const PartitionRange range = tiers_.routes().range();
  for (uint32_t i = 0; i < shards_.size(); ++i) {
    // Reserve a little less than the shard's expected share, so that no shard holds memory that
    // another needs.
    const size_t share = rows / range.size() * range.Piece(i, shards_.size()).size() / 100 * 98;
    const WriterLock lock(shards_[i]->mutex);
    if (!shards_[i]->Reserve(share)) return shards_[i]->Trim();
    shards_[i]->Release(share);
  }
}

void Table::SetKeyCount(KeyCount count) {
  const KeyCount counted = stats().keys;
  const WriterLock lock(shards_[0]->mutex);
  shards_[0]->AddKeys({count.rows - counted.rows, count.waiting - counted.waiting});
}

void Table::PassTurn(uint64_t turn) {
  for (const auto& shard : shards_) {
    shard->turnstile.Enter(turn);
    shard->turnstile.Leave();
  }
}

// This sets spilled_ and then reads unpinned_writes_. TableWrite::Reserve increments
// unpinned_writes_ and then reads spilled_. So at least one of the two sees the other's change.
bool Table::StartSpilling() {
  next_to_return_ = 0;
  spilled_ = true;
  return unpinned_writes_ == 0;
}

bool Table::TakeManyErasures() {
  if (erasures_ == 0 || !spilled()) return false;
  const KeyCount keys = stats().keys;
  if (erasures_ < static_cast<uint64_t>(keys.rows + keys.waiting) / 16) return false;
  erasures_ = 0;
  return true;
}

TableStats Table::stats() const {
  TableStats stats{.disk_lookups = disk_lookups_};
  for (const auto& shard : shards_) {
    const WriterLock lock(shard->mutex);
    stats.keys += shard->keys();
    stats.rows_in_memory += shard->rows_in_memory();
    for (const RecordSetId id : kRecordSets) {
      const RecordSet& records = shard->records(id);
      stats.records += records.size();
      stats.record_bytes += records.size() * records.record_bytes();
      stats.memory_bytes += records.bytes();
    }
  }
  return stats;
}

}  // namespace sparsekv
