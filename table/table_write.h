// One write to one table, in two halves: Prepare does all that can fail, and Apply cannot.
#pragma once

#include "table/table.h"

namespace sparsekv {

// Used by one thread. A write that is prepared and not applied undoes itself.
class TableWrite {
 public:
  // `batch` is merged and grouped by the table's routes. Both must outlive the write.
  TableWrite(Table& table, const KeyBatch& batch) : table_(table), batch_(batch) {}
  TableWrite(const TableWrite&) = delete;
  TableWrite& operator=(const TableWrite&) = delete;
  ~TableWrite();

  // Sets memory aside, and brings the rows in from disk. With `overwrite_disk_rows` it takes every
  // key to be on disk, and reads none: the write must erase them or set every byte.
  Status Prepare(bool overwrite_disk_rows = false);

  // `turn` is from Table::TakeTurn. A null editor erases the rows.
  void Apply(uint64_t turn, const RowEditor* editor);

 private:
  enum class Holds : uint8_t { kNothing, kReservations, kPins };

  bool Reserve();
  void EndReservations(size_t groups);

  Table& table_;
  const KeyBatch& batch_;
  Holds holds_ = Holds::kNothing;
};

}  // namespace sparsekv
