#include "engine/variable/bulk_rows.h"

#include "table/table_write.h"

namespace sparsekv {
namespace {

// Small enough to fit the smallest memory budget, and to keep a write's rows in the CPU's cache.
constexpr size_t kWriteBytes = 1 * kMiB;
constexpr size_t kMinIngestBytes = 1 * kMiB;
constexpr size_t kIngestBytes = 32 * kMiB;
constexpr size_t kScanBytes = 8 * kMiB;

class FillingEditor final : public RowEditor {
 public:
  FillingEditor(Entries entries, const RowFiller* fill) : entries_(entries), fill_(fill) {}

  RowKind Edit(size_t entry, Key /*key*/, RowKind /*row_kind*/, std::byte* payload) const override {
    return (*fill_)(entries_[entry].position, payload);
  }

 private:
  Entries entries_;
  const RowFiller* fill_;
};

// Without `fill`, erases the keys.
Status WriteInSlices(Table& table, std::span<const Key> keys, const RowFiller* fill,
                     bool over_disk_rows) {
  const size_t slice_keys = KeysPerSlice(table);
  for (size_t first = 0; first < keys.size(); first += slice_keys) {
    const auto from_first = [&](size_t i, std::byte* payload) {
      return (*fill)(first + i, payload);
    };
    const RowFiller fill_slice = from_first;
    RETURN_IF_ERROR(WriteSlice(
        table, keys.subspan(first, std::min(slice_keys, keys.size() - first)),
        fill != nullptr ? &fill_slice : nullptr, over_disk_rows, [&] { return table.TakeTurn(); }));
  }
  return OkStatus();
}

}  // namespace

size_t KeysPerSlice(const Table& table) {
  return DivideRoundingUp(kWriteBytes, table.record_bytes());
}

Status WriteSlice(Table& table, std::span<const Key> keys, const RowFiller* fill,
                  bool over_disk_rows, absl::FunctionRef<StatusOr<uint64_t>()> take_turn) {
  ASSIGN_OR_RETURN(KeyBatch batch, KeyBatch::Group(keys, table.tiers().routes()));
  batch.MergeRepeats();
  RETURN_IF_ERROR(table.tiers().WaitForRoom());
  const FillingEditor editor(batch.entries(), fill);
  TableWrite write(table, batch, fill != nullptr ? RowAction(&editor) : Eraser());
  RETURN_IF_ERROR(write.Prepare(over_disk_rows));
  ASSIGN_OR_RETURN(const uint64_t turn, take_turn());
  write.Apply(turn);
  return OkStatus();
}

Status PutRows(Table& table, std::span<const Key> keys, RowFiller fill, bool over_disk_rows) {
  return WriteInSlices(table, keys, &fill, over_disk_rows);
}

Status EraseRows(Table& table, std::span<const Key> keys, bool over_disk_rows) {
  return WriteInSlices(table, keys, nullptr, over_disk_rows);
}

bool ShouldIngest(const Table& table, double full, double others) {
  const RecordSizes sizes = table.on_disk().sizes;
  const double bytes = full * static_cast<double>(sizes.full_bytes) +
                       others * static_cast<double>(sizes.short_bytes);
  return bytes > kMinIngestBytes && !table.tiers().HasRoomFor(sizes, full, others);
}

Status IngestRows(Table& table, std::span<const Key> keys, RowFiller fill) {
  Records rows(table.record_bytes());
  const size_t rows_per_file = std::min(kIngestBytes / rows.record_bytes(), keys.size());
  for (size_t next = 0; next < keys.size();) {
    rows.Resize(0);
    rows.Resize(rows_per_file);
    size_t filled = 0;
    for (; next < keys.size() && filled < rows_per_file; ++next) {
      Row& row = rows[filled] = {.key = keys[next], .epoch = 0, .pins = 0, .heat = 0, .flags = 0};
      row.flags = static_cast<uint8_t>(fill(next, row.payload()));
      filled += row.present() ? 1 : 0;
    }
    rows.Resize(filled);
    RETURN_IF_ERROR(table.Ingest(rows));
  }
  return OkStatus();
}

StatusOr<Records> NextRows(Table& table, ScanCursor& cursor) {
  const PartitionRange range = table.tiers().routes().range();
  const size_t limit = kScanBytes / table.record_bytes();
  Records rows(table.record_bytes());
  std::optional<uint64_t> next = std::max(cursor.position, range.first_hash());
  const auto finished = [&] { return cursor.done || !next || *next > range.last_hash(); };
  while (!finished() && rows.size() <= limit / 2) {
    ASSIGN_OR_RETURN(next, table.Scan(next.value_or(0), limit - rows.size(), rows));
  }
  cursor.done = finished();
  cursor.position = next.value_or(0);
  return rows;
}

std::vector<Key> KeysOf(const Records& rows) {
  std::vector<Key> keys(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) keys[i] = rows[i].key;
  return keys;
}

}  // namespace sparsekv
