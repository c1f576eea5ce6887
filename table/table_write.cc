#include "table/table_write.h"

namespace sparsekv {
namespace {

// A write of up to this size reserves room as if every key were new. A larger one pins its rows
// instead, which allocates only for the keys that are new.
constexpr size_t kMaxBlindReservationBytes = 16 * kMiB;

}  // namespace

TableWrite::~TableWrite() {
  if (holds_ == Holds::kReservations) EndReservations(batch_.groups());
  if (holds_ == Holds::kPins) table_.Release(batch_);
}

Status TableWrite::Prepare(bool overwrite_disk_rows) {
  if (Reserve()) {
    holds_ = Holds::kReservations;
    return OkStatus();
  }
  if (erases() && !std::get<Eraser>(action_).only_if && table_.spilled())
    return PrepareErase(overwrite_disk_rows);
  RETURN_IF_ERROR(table_.Hold(batch_, overwrite_disk_rows ? PinFor::kOverwrite : PinFor::kWrite));
  holds_ = Holds::kPins;
  return OkStatus();
}

// An erase only has to know which keys have rows, so it keeps none of their values in memory.
Status TableWrite::PrepareErase(bool overwrite_disk_rows) {
  std::vector<uint32_t> loading;
  RETURN_IF_ERROR(table_.PinHeaders(batch_, loading));
  holds_ = Holds::kPins;
  on_disk_.assign(batch_.entries().size(), RowKind::kFull);
  if (overwrite_disk_rows) return OkStatus();
  Records fetched(table_.record_bytes());
  std::vector<Key> keys;
  for (size_t done = 0; done < loading.size(); done += keys.size()) {
    keys.resize(std::min(loading.size() - done, table_.keys_per_fetch()));
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = batch_.entries()[loading[done + i]].key;
    RETURN_IF_ERROR(table_.Fetch(keys, /*pinned=*/false, fetched));
    for (size_t i = 0; i < keys.size(); ++i) on_disk_[loading[done + i]] = fetched[i].row_kind();
  }
  return OkStatus();
}

// The fast path. While nothing is on disk, a write needs no pins. It reserves room as if every key
// were new, and then visits each row only once, in Apply.
bool TableWrite::Reserve() {
  const size_t bytes = erases() ? 0 : batch_.entries().size() * table_.record_bytes();
  if (table_.spilled() || bytes > kMaxBlindReservationBytes) return false;
  ++table_.unpinned_writes_;
  if (table_.spilled()) {
    EndReservations(0);
    return false;
  }
  for (size_t i = 0; i < batch_.groups(); ++i) {
    Shard& shard = *table_.shards()[i];
    if (shard.TryReserve(RoomFor(i))) continue;
    if (const WriterLock lock(shard.mutex); shard.Reserve(RoomFor(i))) continue;
    EndReservations(i);
    return false;
  }
  return true;
}

void TableWrite::EndReservations(size_t groups) {
  for (size_t i = 0; i < groups; ++i) {
    Shard& shard = *table_.shards()[i];
    const WriterLock lock(shard.mutex);
    shard.Release(RoomFor(i));
    shard.Trim();
  }
  --table_.unpinned_writes_;
}

size_t TableWrite::Apply(uint64_t turn) noexcept {
  size_t erased = 0;
  const bool pinned = std::exchange(holds_, Holds::kNothing) == Holds::kPins;
  for (size_t i = 0; i < batch_.groups(); ++i) {
    Shard& shard = *table_.shards()[i];
    const Entries entries = batch_.group(i);
    shard.turnstile.Enter(turn);
    if (!entries.empty()) {
      const WriterLock lock(shard.mutex);
      if (const auto* batched = std::get_if<const BatchEditor*>(&action_)) {
        shard.Edit(entries, batch_.start(i), **batched, pinned, remembered_);
      } else if (const auto* editor = std::get_if<const RowEditor*>(&action_)) {
        shard.Edit(entries, batch_.start(i), **editor, pinned, table_.spilled(), remembered_);
      } else if (const auto* eraser = std::get_if<Eraser>(&action_)) {
        const auto on_disk = std::span(on_disk_).subspan(on_disk_.empty() ? 0 : batch_.start(i));
        erased += shard.Erase(entries, eraser->only_if, on_disk, pinned, table_.spilled());
      }
    }
    shard.turnstile.Leave();
  }
  if (!pinned) --table_.unpinned_writes_;
  if (table_.spilled()) {
    table_.tiers().NoteSpilledWrite(batch_.entries().size());
    if (erases()) table_.erasures_ += batch_.entries().size();
  }
  table_.tiers().NoteGrowth();
  return erased;
}

}  // namespace sparsekv
