// A reference model of a variable, kept in a plain map. It shares only the accessor's code with the
// engine.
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

  // These assume valid arguments.
  void Write(const WriteOp& op);
  std::string Read(Key key, size_t column, Missing missing) const;
  uint64_t Shrink(const ShrinkOptions& options);

  bool Has(Key key) const { return rows.contains(key) && rows.at(key).visible(); }
  ModelVariable As(const Accessor& to, RowConverter::Keep keep, Counters next) const;
  VariableImage Image() const;
};

}  // namespace sparsekv
