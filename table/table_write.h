// One write to one table, in two halves: Prepare does all that can fail, and Apply cannot.
#pragma once

#include "table/table.h"

namespace sparsekv {

// Used by one thread. If the write was prepared but not applied, the destructor releases its pins
// or reservations.
class TableWrite {
 public:
  // `batch` must be merged, and grouped by the table's routes. The table, the batch and the
  // action's editor must outlive the write.
  TableWrite(Table& table, const KeyBatch& batch, RowAction action, Places remembered = {})
      : table_(table), batch_(batch), action_(std::move(action)), remembered_(remembered) {}
  TableWrite(const TableWrite&) = delete;
  TableWrite& operator=(const TableWrite&) = delete;
  ~TableWrite();

  // Sets memory aside, and brings the rows in from disk. With `overwrite_disk_rows` it assumes that
  // every key is on disk, and reads none: the write must then erase the rows or set their every
  // byte.
  Status Prepare(bool overwrite_disk_rows = false);

  // `turn` is from Table::TakeTurn. Returns how many visible rows it erased.
  // A write that is in the log cannot be left half done, so a failed allocation of a few bytes
  // here ends the process, and recovery finishes the write.
  size_t Apply(uint64_t turn) noexcept;

 private:
  enum class Holds : uint8_t { kNothing, kReservations, kPins };

  bool erases() const { return std::holds_alternative<Eraser>(action_); }
  size_t RoomFor(size_t group) const { return erases() ? 0 : batch_.group(group).size(); }
  bool Reserve();
  Status PrepareErase(bool overwrite_disk_rows);
  void EndReservations(size_t groups);

  Table& table_;
  const KeyBatch& batch_;
  const RowAction action_;
  const Places remembered_;
  Holds holds_ = Holds::kNothing;
  // Set by PrepareErase: the row kind on disk of each entry that was not in memory.
  std::vector<RowKind> on_disk_;
};

}  // namespace sparsekv
