// A shard's memory, and the changes that calls make to its rows.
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

uint32_t Shard::Bring(const Entry& entry, uint8_t flags) {
  if (const uint32_t found = narrow().Find(entry); found != kNoRow)
    return Move(kNarrow, found, kWide, entry.hash);
  const uint32_t number = wide().Insert(entry.hash);
  wide()[number] = {.key = entry.key, .epoch = 0, .pins = 0, .heat = 0, .flags = flags};
  if (wide()[number].visible()) ++rows_in_memory_;
  return number;
}

uint32_t Shard::Move(RecordSetId from, uint32_t number, RecordSetId to, uint32_t hash) {
  Row& row = record_sets_[from][number];
  // The snapshot could miss it in the other lane, or meet it again there.
  if (record_sets_[from].Captures(row)) {
    record_sets_[from].HandOverIfCaptured(number);
    row.epoch = epoch_;
  }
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

// Once a table has spilled, a clean absent row spares the next call a trip to the disk.
void Shard::Settle(RecordSetId id, uint32_t number, uint32_t hash, bool spilled) {
  const Row& row = record_sets_[id][number];
  if (row.full() || row.pins != 0) return;
  if (row.loading() || (!row.present() && !spilled)) {
    Remove(id, number);
  } else if (id == kWide && narrow().Grow(narrow().size() + size_t{1})) {
    Move(kWide, number, kNarrow, hash);
  }
}

void Shard::Mark(Row& row, RowKind row_kind, bool dirty) {
  rows_in_memory_ -= row.visible() ? 1 : 0;
  keys_.Add(row.row_kind(), -1);
  row.flags = static_cast<uint8_t>(row_kind) | (dirty ? Row::kDirty : 0);
  row.epoch = epoch_;
  keys_.Add(row_kind, 1);
  rows_in_memory_ += row.visible() ? 1 : 0;
}

// Bring looks there one key at a time, which would wait for memory on each.
void Shard::WarmShortRecords(Entries entries) {
  if (narrow().size() != 0) narrow().Visit(entries, narrow().record_bytes(), [](auto...) {});
}

bool Shard::Pin(Entries entries, uint8_t flags, std::vector<Key>& loading) {
  size_t missing = 0;
  bool countable = true;
  wide().Visit(entries, sizeof(Row), [&](size_t, uint32_t, const Row* row) {
    missing += row == nullptr ? 1 : 0;
    countable &= row == nullptr || row->pins != UINT16_MAX;
  });
  if (!countable || !Reserve(missing)) return false;
  WarmShortRecords(entries);
  wide().Visit(entries, sizeof(Row), [&](size_t i, uint32_t, Row* row) {
    if (row == nullptr) row = &wide()[Bring(entries[i], flags)];
    ++row->pins;
    if (row->loading()) loading.push_back(entries[i].key);
  });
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
  wide().Visit(entries, wide().record_bytes(), [&](size_t i, uint32_t, Row* row) {
    // Someone else may have installed it first, and even changed it since.
    if (!row->loading()) return;
    const Row& stored = fetched[entries[i].position];
    row->flags = stored.flags;
    if (!stored.present()) return;
    row->epoch = stored.epoch;
    row->heat = stored.heat;
    row->Warm();
    std::memcpy(row->payload(), stored.payload(), wide().record_bytes() - sizeof(Row));
    if (row->visible()) ++rows_in_memory_;
  });
}

void Shard::Unpin(Entries entries, bool spilled) {
  // The narrow lane comes first, or a row that settles there would be met twice.
  for (const RecordSetId id : {kNarrow, kWide}) {
    if (record_sets_[id].size() == 0) continue;
    record_sets_[id].Visit(entries, sizeof(Row), [&](size_t i, uint32_t number, Row* row) {
      if (row == nullptr) return;
      --row->pins;
      Settle(id, number, entries[i].hash, spilled);
    });
  }
}

[[gnu::noinline]] Row& Shard::Open(const Entry& entry, uint32_t number, const BatchEditor& editor) {
  if (number == kNoRow) number = Bring(entry, Row::kAbsent);
  wide().HandOverIfCaptured(number);
  Row& row = wide()[number];
  if (!row.present()) {
    editor.Initialize(row.key, row.payload());
    ++keys_.rows;
    ++rows_in_memory_;
  }
  return row;
}

void Shard::Edit(Entries entries, size_t first_entry, const BatchEditor& editor, bool pinned) {
  constexpr size_t kRows = BatchEditor::kMaxRows;
  std::array<std::byte*, kRows> payloads{};
  const size_t size_before = wide().size();
  const auto visit = [=, this, &editor, &payloads, capturing = wide().capturing(), epoch = epoch_,
                      unpins = uint16_t{pinned}](size_t i, uint32_t number, Row* row) {
    if (row == nullptr || capturing || !row->present()) [[unlikely]] {
      row = &Open(entries[i], number, editor);
    }
    row->epoch = epoch;
    row->pins -= unpins;
    row->flags = Row::kDirty;
    row->Warm();
    payloads[i % kRows] = row->payload();
    if (i % kRows == kRows - 1) editor.EditBatch(first_entry + i + 1 - kRows, payloads);
  };
  wide().Visit(entries, wide().record_bytes(), visit);
  if (const size_t rest = entries.size() % kRows; rest != 0)
    editor.EditBatch(first_entry + entries.size() - rest, std::span(payloads).first(rest));
  if (!pinned) Release(entries.size() - (wide().size() - size_before));
}

void Shard::Edit(Entries entries, size_t first_entry, const RowEditor& editor, bool pinned,
                 bool spilled) {
  size_t inserted = 0;
  if (!pinned) WarmShortRecords(entries);
  wide().Visit(entries, wide().record_bytes(), [&](size_t i, uint32_t number, Row* row) {
    if (row == nullptr) {
      number = Bring(entries[i], Row::kAbsent);
      row = &wide()[number];
      ++inserted;
    }
    // An absent row may stay as it is, and has no payload to spoil.
    if (row->present()) wide().HandOverIfCaptured(number);
    const RowKind row_kind =
        editor.Edit(first_entry + i, row->key, row->row_kind(), row->payload());
    if (row_kind != RowKind::kAbsent) {
      if (!row->present()) wide().HandOverIfCaptured(number);
      Mark(*row, row_kind, /*dirty=*/true);
      row->Warm();
    }
    row->pins -= pinned ? 1 : 0;
    Settle(kWide, number, entries[i].hash, spilled);
  });
  if (!pinned) Release(entries.size() - inserted);
}

size_t Shard::Erase(Entries entries, const RowTest& only_if, std::span<const RowKind> on_disk,
                    bool pinned, bool spilled) {
  const int64_t rows_before = keys_.rows;
  for (const RecordSetId id : {kNarrow, kWide}) {
    if (record_sets_[id].size() == 0) continue;
    record_sets_[id].Visit(entries, sizeof(Row), [&](size_t i, uint32_t number, Row* row) {
      if (row == nullptr) return;
      row->pins -= pinned ? 1 : 0;
      // The disk's row cannot have changed while this placeholder stood for it.
      if (row->loading() && !on_disk.empty()) {
        row->flags = static_cast<uint8_t>(on_disk[i]);
        rows_in_memory_ += row->visible() ? 1 : 0;
      }
      if (row->present() && (!only_if || only_if(*row))) {
        record_sets_[id].HandOverIfCaptured(number);
        NoteErasure(row->key);
        Mark(*row, RowKind::kAbsent, /*dirty=*/spilled);
        row->heat = 0;
      }
      Settle(id, number, entries[i].hash, spilled);
    });
  }
  Trim();
  return rows_before - keys_.rows;
}

}  // namespace sparsekv
