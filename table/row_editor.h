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
  // Changes the row of the batch's entry `entry`, and returns its new kind. `payload` has room for
  // a full row. It may return kAbsent only if the row was absent.
  virtual RowKind Edit(size_t entry, Key key, RowKind row_kind, std::byte* payload) const = 0;
};

// Edits several rows in each call, which is faster than RowEditor. Only for a table whose rows are
// all full.
class BatchEditor {
 public:
  // The most rows in one call of EditBatch. It is small, so that editing overlaps the prefetching
  // of later rows.
  static constexpr size_t kMaxRows = 8;

  virtual ~BatchEditor() = default;
  // Gives a new row its first value, before EditBatch sees it.
  virtual void Initialize(Key key, std::byte* payload) const = 0;
  // payloads[i] belongs to the batch's entry `first_entry + i`.
  virtual void EditBatch(size_t first_entry, std::span<std::byte* const> payloads) const = 0;
};

// Called only on present rows. For a short or waiting row it must not read past the short payload.
using RowTest = std::function<bool(const Row&)>;

struct Eraser {
  RowTest only_if;  // If empty, every row of the batch is erased.
};

using RowAction = std::variant<const RowEditor*, const BatchEditor*, Eraser>;

}  // namespace sparsekv
