// A shard's memory, and the changes that calls make to its rows.
#include "table/shard.h"

namespace sparsekv {
namespace {

// The index takes its tag and its bucket from the same 32 bits, and they must not overlap much.
constexpr size_t kMaxRowsPerShard = size_t{1} << 30;

}  // namespace

bool Shard::TryReserve(size_t rows) {
  const auto wanted = static_cast<int64_t>(rows);
  for (int64_t spare = spare_; spare >= wanted;) {
    if (spare_.compare_exchange_weak(spare, spare - wanted)) return true;
  }
  return false;
}

bool Shard::Reserve(size_t rows) {
  if (TryReserve(rows)) return true;
  const size_t taken = capacity() - spare_.exchange(0);
  const size_t needed = taken + rows;
  const bool grown =
      needed <= kMaxRowsPerShard && arena_.Grow(needed) && index_.Grow(needed, arena_);
  Release(capacity() - (grown ? needed : taken));
  return grown;
}

void Shard::Trim() {
  const size_t taken = capacity() - spare_.exchange(0);
  arena_.Shrink(taken);
  index_.Shrink(taken, arena_);
  Release(capacity() - taken);
}

uint32_t Shard::Insert(const Entry& entry, uint8_t flags) {
  const uint32_t number = arena_.Append();
  arena_[number] = {.key = entry.key, .epoch = 0, .pins = 0, .heat = 0, .flags = flags};
  index_.buckets().Insert(entry.hash, number);
  if (arena_[number].present()) ++rows_in_memory_;
  return number;
}

void Shard::Remove(uint32_t number) {
  Row& row = arena_[number];
  if (row.present()) --rows_in_memory_;
  index_.buckets().Erase(HashKey(row.key), number);
  const uint32_t last = arena_.size() - 1;
  if (number != last) {
    if (capture_ && number < capture_->cursor) HandOverIfCaptured(last);
    std::memcpy(&row, &arena_[last], arena_.record_bytes());
    index_.buckets().Renumber(HashKey(row.key), last, number);
  }
  arena_.RemoveLast();
  Release(1);
}

// Once a table has spilled, a clean absent row spares the next call a trip to the disk.
void Shard::RemoveIfUseless(uint32_t number, bool spilled) {
  const Row& row = arena_[number];
  if (row.pins == 0 && (row.loading() || (!row.present() && !spilled))) Remove(number);
}

bool Shard::Pin(Entries entries, uint8_t flags, std::vector<Key>& loading) {
  size_t missing = 0;
  bool countable = true;
  Visit(entries, sizeof(Row), [&](size_t, uint32_t, const Row* row) {
    missing += row == nullptr ? 1 : 0;
    countable &= row == nullptr || row->pins != UINT16_MAX;
  });
  if (!countable || !Reserve(missing)) return false;
  Visit(entries, sizeof(Row), [&](size_t i, uint32_t, Row* row) {
    if (row == nullptr) row = &arena_[Insert(entries[i], flags)];
    ++row->pins;
    if (row->loading()) loading.push_back(entries[i].key);
  });
  return true;
}

void Shard::Install(Entries entries, const Records& fetched) {
  Visit(entries, arena_.record_bytes(), [&](size_t i, uint32_t, Row* row) {
    // Someone else may have installed it first, and even changed it since.
    if (!row->loading()) return;
    const Row& stored = fetched[entries[i].position];
    row->flags = stored.flags;
    if (!stored.present()) return;
    row->epoch = stored.epoch;
    row->heat = stored.heat;
    row->Warm();
    std::memcpy(row->payload(), stored.payload(), arena_.record_bytes() - sizeof(Row));
    ++rows_in_memory_;
  });
}

void Shard::Unpin(Entries entries, bool spilled) {
  Visit(entries, sizeof(Row), [&](size_t, uint32_t number, Row* row) {
    --row->pins;
    RemoveIfUseless(number, spilled);
  });
}

void Shard::Edit(Entries entries, size_t first_entry, const RowEditor& editor, bool pinned) {
  std::array<std::byte*, RowEditor::kMaxRows> payloads{};
  size_t inserted = 0;
  Visit(entries, arena_.record_bytes(), [&](size_t i, uint32_t number, Row* row) {
    if (row == nullptr) {
      number = Insert(entries[i], Row::kAbsent);
      row = &arena_[number];
      ++inserted;
    }
    if (capture_) HandOverIfCaptured(number);
    if (!row->present()) {
      editor.Initialize(row->key, row->payload());
      ++rows_;
      ++rows_in_memory_;
    }
    row->epoch = epoch_;
    row->pins -= pinned ? 1 : 0;
    row->flags = Row::kDirty;
    row->Warm();

    const size_t slot = i % RowEditor::kMaxRows;
    payloads[slot] = row->payload();
    if (slot == RowEditor::kMaxRows - 1 || i == entries.size() - 1) {
      editor.Edit(first_entry + i - slot, std::span(payloads).first(slot + 1));
    }
  });
  if (!pinned) Release(entries.size() - inserted);
}

void Shard::Erase(Entries entries, bool pinned, bool spilled) {
  Visit(entries, sizeof(Row), [&](size_t, uint32_t number, Row* row) {
    if (row == nullptr) return;
    row->pins -= pinned ? 1 : 0;
    if (row->present()) {
      HandOverIfCaptured(number);
      NoteErasure(row->key);
      row->epoch = epoch_;
      row->heat = 0;
      row->flags = Row::kAbsent | (spilled ? Row::kDirty : 0);
      --rows_;
      --rows_in_memory_;
    }
    RemoveIfUseless(number, spilled);
  });
  Trim();
}

}  // namespace sparsekv
