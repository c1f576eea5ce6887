// The ways in which a write can change rows. All run under a shard's lock, and cannot fail.
#pragma once

#include <functional>
#include <span>
#include <variant>

#include "table/row.h"

namespace sparsekv {

class RowEditor {
 public:
  virtual ~RowEditor() = default;
  // Changes the row of the batch's entry `entry`, and returns its new form. `payload` has room for
  // a full row. Only an absent row may end absent.
  virtual RowKind Edit(size_t entry, Key key, RowKind row_kind, std::byte* payload) const = 0;
};

// The faster way, for a table whose rows are all full.
class BatchEditor {
 public:
  // For each call of EditBatch: few enough that its work overlaps the prefetches.
  static constexpr size_t kMaxRows = 8;

  virtual ~BatchEditor() = default;
  // Gives a new row its first value, before EditBatch sees it.
  virtual void Initialize(Key key, std::byte* payload) const = 0;
  // payloads[i] belongs to the batch's entry `first_entry + i`.
  virtual void EditBatch(size_t first_entry, std::span<std::byte* const> payloads) const = 0;
};

// It sees present rows, and of a short one only the short length.
using RowTest = std::function<bool(const Row&)>;

struct Eraser {
  RowTest only_if;  // May be empty.
};

using RowAction = std::variant<const RowEditor*, const BatchEditor*, Eraser>;

}  // namespace sparsekv
