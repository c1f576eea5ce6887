// A variable as a plain map. It shares the accessor with the engine, and nothing else.
#pragma once

#include "accessor/row_converter.h"
#include "tests/support/testing.h"

namespace sparsekv {

struct ModelRow {
  RowKind row_kind = RowKind::kAbsent;
  std::vector<std::byte> payload;

  bool visible() const { return row_kind == RowKind::kFull || row_kind == RowKind::kShort; }
};

struct ModelVariable {
  Accessor accessor;
  Counters counters = {};
  std::map<Key, ModelRow> rows = {};

  const VariableSpec& spec() const { return accessor.spec(); }

  // These take what is valid.
  void Write(const WriteOp& op);
  std::string Read(Key key, size_t column, Missing missing) const;
  uint64_t Shrink(const ShrinkOptions& options);

  bool Has(Key key) const { return rows.contains(key) && rows.at(key).visible(); }
  ModelVariable As(const Accessor& to, RowConverter::Keep keep, Counters next) const;
  VariableImage Image() const;
};

}  // namespace sparsekv
