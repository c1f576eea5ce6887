// Brings a table that has spilled back into memory, once all of it fits.
#include "table/table.h"

namespace sparsekv {

KeyCount Table::KeysToReturn() const {
  const TableStats now = stats();
  // The count of waiting keys is an estimate, which takes absent keys in memory for waiting ones.
  const auto other_records = static_cast<int64_t>(now.records - now.rows_in_memory);
  return {now.keys.rows - static_cast<int64_t>(now.rows_in_memory),
          std::max<int64_t>(now.keys.waiting - other_records, 0)};
}

// Only this thread evicts. So the table's rows on disk stay as they are from the first call to the
// last, and each that a call has brought in stays in memory. StartSpilling starts it all over.
Status Table::ReturnSomeRows(size_t bytes) {
  Records rows(record_bytes());
  std::vector<Key> keys;
  std::optional<uint64_t> next;
  RETURN_IF_ERROR(tiers_.disk()->Scan(on_disk(), {next_to_return_}, [&](const Row& row) {
    if (rows.bytes() >= bytes) {
      next = HashKey(row.key);
      return false;
    }
    rows.Append(&row);
    keys.push_back(Key{row.key});
    return true;
  }));
  ASSIGN_OR_RETURN(const KeyBatch batch, KeyBatch::Group(keys, tiers_.routes()));
  std::vector<Key> loading;
  RETURN_IF_ERROR(Pin(batch, PinFor::kRead, loading));
  for (size_t i = 0; i < batch.groups(); ++i) {
    const WriterLock lock(shards_[i]->mutex);
    shards_[i]->Install(batch.group(i), rows);
    // Saves and recovery points must not count on the disk's copy, which is about to go.
    shards_[i]->MarkDirty(batch.group(i));
  }
  Unpin(batch, batch.groups());
  next_to_return_ = next.value_or(0);
  if (next) return OkStatus();

  if (const int64_t missing = KeysToReturn().rows; missing != 0)
    return DataLoss("{} of its rows were not found on disk", missing);
  // The id changes first, so that whoever sees the rest also sees that.
  const TableId old_id = id_.exchange(tiers_.TakeTableId());
  spilled_ = false;
  for (const auto& shard : shards_) shard->ForgetAbsentKeys();
  tiers_.disk()->Purge(old_id);
  return OkStatus();
}

}  // namespace sparsekv
