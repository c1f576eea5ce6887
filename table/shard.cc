// A shard's reservations, pins, edits and erases.
#include "table/shard.h"

namespace sparsekv {

bool Shard::TryReserve(size_t rows) {
  const auto wanted = static_cast<int64_t>(rows);
  for (int64_t spare = spare_; spare >= wanted;) {
    if (spare_.compare_exchange_weak(spare, spare - wanted)) return true;
  }
  return false;
}

bool Shard::Reserve(size_t rows) {
  if (TryReserve(rows)) return true;
  const size_t taken = wide().capacity() - spare_.exchange(0);
  const bool grown = wide().Grow(taken + rows);
  Release(wide().capacity() - taken - (grown ? rows : 0));
  return grown;
}

void Shard::Trim() {
  const size_t taken = wide().capacity() - spare_.exchange(0);
  wide().Shrink(taken);
  Release(wide().capacity() - taken);
  narrow().Shrink(narrow().size());
}

uint32_t Shard::BringToWide(const Entry& entry, uint8_t flags) {
  if (const uint32_t found = narrow().Find(entry); found != kNoRow)
    return Move(kNarrow, found, kWide, entry.hash);
  const uint32_t number = wide().Insert(entry.hash);
  wide()[number] = {.key = entry.key, .epoch = 0, .pins = 0, .heat = 0, .flags = flags};
  if (wide()[number].visible()) ++rows_in_memory_;
  return number;
}

uint32_t Shard::Move(RecordSetId from, uint32_t number, RecordSetId to, uint32_t hash) {
  Row& row = record_sets_[from][number];
  // A snapshot walks the two sets at different times, and could miss a row that moves or see it
  // twice. So hand the row over now, and end its capture by giving it the current epoch.
  if (record_sets_[from].Captures(row)) {
    record_sets_[from].HandOverIfCaptured(number);
    row.epoch = epoch_;
  }
  if (listing_) moved_.push_back(Key{row.key});
  const uint32_t moved = record_sets_[to].Insert(hash);
  CopyRecord(record_sets_[to][moved], record_sets_[to].record_bytes(), &row,
             record_sets_[from].record_bytes());
  record_sets_[from].Remove(number);
  if (from == kWide) Release(1);
  return moved;
}

void Shard::Remove(RecordSetId id, uint32_t number) {
  if (record_sets_[id][number].visible()) --rows_in_memory_;
  record_sets_[id].Remove(number);
  if (id == kWide) Release(1);
}

// Once a table has spilled, absent records are kept. A dirty one is a tombstone, and a clean one
// saves the next call a read from disk.
void Shard::RemoveOrNarrow(RecordSetId id, uint32_t number, uint32_t hash, bool spilled) {
  const Row& row = record_sets_[id][number];
  if (row.full() || row.pins != 0) return;
  if (row.loading() || (!row.present() && !spilled)) {
    Remove(id, number);
  } else if (id == kWide && narrow().Grow(narrow().size() + size_t{1})) {
    Move(kWide, number, kNarrow, hash);
  }
}

void Shard::NoteWrite(Row& row, RowKind row_kind, bool dirty) {
  rows_in_memory_ -= row.visible() ? 1 : 0;
  keys_.Add(row.row_kind(), -1);
  row.flags = static_cast<uint8_t>(row_kind) | (dirty ? Row::kDirty : 0);
  row.epoch = epoch_;
  keys_.Add(row_kind, 1);
  rows_in_memory_ += row.visible() ? 1 : 0;
}

// BringToWide searches the narrow set one key at a time, and would miss the cache on each.
void Shard::PrefetchNarrowRecords(Entries entries) {
  if (narrow().size() != 0) narrow().Visit(entries, narrow().record_bytes(), [](auto...) {});
}

bool Shard::Pin(Entries entries, uint8_t flags, bool widen, std::vector<Key>& loading) {
  size_t missing = 0;
  bool pins_fit = true;
  wide().Visit(entries, sizeof(Row), [&](size_t, uint32_t, const Row* row) {
    missing += row == nullptr ? 1 : 0;
    pins_fit &= row == nullptr || row->pins != UINT16_MAX;
  });
  if (narrow().size() != 0) {
    narrow().Visit(entries, narrow().record_bytes(), [&](size_t, uint32_t, const Row* row) {
      pins_fit &= row == nullptr || row->pins != UINT16_MAX;
    });
  }
  if (!pins_fit || !Reserve(missing)) return false;
  const size_t size_before = wide().size();
  const auto pin = [&](size_t i, uint32_t, Row* row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (row == nullptr && !widen) {
      const uint32_t number = narrow().Find(entries[i]);
      // A placeholder moves all the same, since it needs room for whatever the disk has.
      if (number != kNoRow && !narrow()[number].loading()) row = &narrow()[number];
    }
    if (row == nullptr) row = &wide()[BringToWide(entries[i], flags)];
    ++row->pins;
    if (row->loading()) loading.push_back(entries[i].key);
  };
  wide().Visit(entries, sizeof(Row), pin);
  Release(missing - (wide().size() - size_before));
  return true;
}

Row* Shard::Find(const Entry& entry) {
  for (const RecordSet& records : record_sets_) {
    if (const uint32_t number = records.Find(entry); number != kNoRow) return &records[number];
  }
  return nullptr;
}

bool Shard::PinHeaders(Entries entries, size_t first_entry, std::vector<uint32_t>& loading) {
  size_t missing = 0;
  for (const Entry& entry : entries) {
    const Row* row = Find(entry);
    if (row != nullptr && row->pins == UINT16_MAX) return false;
    missing += row == nullptr ? 1 : 0;
  }
  if (!narrow().Grow(narrow().size() + missing)) return false;
  for (size_t i = 0; i < entries.size(); ++i) {
    Row* row = Find(entries[i]);
    if (row == nullptr) {
      row = &narrow()[narrow().Insert(entries[i].hash)];
      *row = {.key = entries[i].key, .epoch = 0, .pins = 0, .heat = 0, .flags = Row::kLoading};
    }
    ++row->pins;
    if (row->loading()) loading.push_back(first_entry + i);
  }
  return true;
}

void Shard::Install(Entries entries, const Records& fetched) {
  const auto install = [&](size_t i, uint32_t, Row* row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    // Another call may have installed the row first, and even changed it since.
    if (row == nullptr || !row->loading()) return;
    const Row& stored = fetched[entries[i].position];
    row->flags = stored.flags;
    if (!stored.present()) return;
    row->epoch = stored.epoch;
    row->heat = stored.heat;
    row->Warm();
    std::memcpy(row->payload(), stored.payload(), wide().record_bytes() - sizeof(Row));
    if (row->visible()) ++rows_in_memory_;
  };
  wide().Visit(entries, wide().record_bytes(), install);
}

void Shard::Unpin(Entries entries, bool spilled) {
  // The narrow set comes first. Otherwise a row that moves there from the wide set would be
  // unpinned twice.
  for (const RecordSetId id : {kNarrow, kWide}) {
    if (record_sets_[id].size() == 0) continue;
    auto unpin = [&](size_t i, uint32_t number, Row* row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
      if (row == nullptr) return;
      --row->pins;
      RemoveOrNarrow(id, number, entries[i].hash, spilled);
    };
    record_sets_[id].Visit(entries, sizeof(Row), unpin);
  }
}

[[gnu::noinline]] Row& Shard::PrepareForBatchEdit(const Entry& entry, uint32_t number,
                                                  const BatchEditor& editor) {
  if (number == kNoRow) number = BringToWide(entry, Row::kAbsent);
  wide().HandOverIfCaptured(number);
  Row& row = wide()[number];
  if (!row.present()) {
    editor.Initialize(row.key, row.payload());
    ++keys_.rows;
    ++rows_in_memory_;
  }
  return row;
}

void Shard::Edit(Entries entries, size_t first_entry, const BatchEditor& editor, bool pinned,
                 Places remembered) {
  constexpr size_t kRows = BatchEditor::kMaxRows;
  std::array<std::byte*, kRows> payloads{};
  const size_t size_before = wide().size();
  const auto visit = [=, this, &editor, &payloads, capturing = wide().capturing(), epoch = epoch_,
                      unpins = uint16_t{pinned}](size_t i, uint32_t number, Row* row)
                         ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
                           if (row == nullptr || capturing || !row->present()) [[unlikely]] {
                             row = &PrepareForBatchEdit(entries[i], number, editor);
                           }
                           row->epoch = epoch;
                           row->pins -= unpins;
                           row->flags = Row::kDirty;
                           row->Warm();
                           payloads[i % kRows] = row->payload();
                           if (i % kRows == kRows - 1)
                             editor.EditBatch(first_entry + i + 1 - kRows, payloads);
                         };
  wide().Visit(entries, wide().record_bytes(), visit, remembered);
  if (const size_t rest = entries.size() % kRows; rest != 0)
    editor.EditBatch(first_entry + entries.size() - rest, std::span(payloads).first(rest));
  if (!pinned) Release(entries.size() - (wide().size() - size_before));
}

void Shard::Edit(Entries entries, size_t first_entry, const RowEditor& editor, bool pinned,
                 bool spilled, Places remembered) {
  size_t inserted = 0;
  if (!pinned) PrefetchNarrowRecords(entries);
  const auto edit = [&](size_t i, uint32_t number, Row* row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (row == nullptr) {
      number = BringToWide(entries[i], Row::kAbsent);
      row = &wide()[number];
      ++inserted;
    }
    // A present row is handed over before the edit changes its payload. An absent row has no
    // payload, and may stay absent, so it is handed over only if the edit creates it.
    if (row->present()) wide().HandOverIfCaptured(number);
    const RowKind row_kind =
        editor.Edit(first_entry + i, row->key, row->row_kind(), row->payload());
    if (row_kind != RowKind::kAbsent) {
      if (!row->present()) wide().HandOverIfCaptured(number);
      NoteWrite(*row, row_kind, /*dirty=*/true);
      row->Warm();
    }
    row->pins -= pinned ? 1 : 0;
    RemoveOrNarrow(kWide, number, entries[i].hash, spilled);
  };
  wide().Visit(entries, wide().record_bytes(), edit, remembered);
  if (!pinned) Release(entries.size() - inserted);
}

size_t Shard::Erase(Entries entries, const RowTest& only_if, std::span<const RowKind> on_disk,
                    bool pinned, bool spilled) {
  const int64_t rows_before = keys_.rows;
  for (const RecordSetId id : {kNarrow, kWide}) {
    if (record_sets_[id].size() == 0) continue;
    auto erase = [&](size_t i, uint32_t number, Row* row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
      if (row == nullptr) return;
      row->pins -= pinned ? 1 : 0;
      // `on_disk` is still accurate: a write to this key would have filled the placeholder first.
      if (row->loading() && !on_disk.empty()) {
        row->flags = static_cast<uint8_t>(on_disk[i]);
        rows_in_memory_ += row->visible() ? 1 : 0;
      }
      if (row->present() && (!only_if || only_if(*row))) {
        record_sets_[id].HandOverIfCaptured(number);
        NoteErasure(row->key);
        NoteWrite(*row, RowKind::kAbsent, /*dirty=*/spilled);
        row->heat = 0;
      }
      RemoveOrNarrow(id, number, entries[i].hash, spilled);
    };
    record_sets_[id].Visit(entries, sizeof(Row), erase);
  }
  Trim();
  return rows_before - keys_.rows;
}

}  // namespace sparsekv
