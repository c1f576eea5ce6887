#include "engine/copy/row_check.h"

#include <nlohmann/json.hpp>

#include "engine/variable/bulk_rows.h"
#include "engine/variable/row_read.h"

namespace sparsekv {
namespace {

// The variable's writes wait while this much is read.
constexpr size_t kMostRows = 2048;
constexpr size_t kMostBytes = kMiB;

// The count of rows is part of it, and so reveals rows that only a backup has.
StatusOr<uint64_t> DigestOf(const Variable& variable, std::span<const Key> keys) {
  std::vector<uint8_t> found(keys.size());
  ReadOp op{variable.name, keys, {}, Missing::kZeros, found};
  std::deque<std::vector<std::byte>> values;
  for (const Column& column : variable.accessor.columns())
    op.columns.push_back({column.name, values.emplace_back(keys.size() * column.row_bytes())});
  RequestSize size;
  RETURN_IF_ERROR(ReadRows(variable, op, size));
  const KeyCount count = variable.table->stats().keys;
  Checksum digest;
  digest.Add(AsBytes(Json{count.rows, count.waiting, Encode(variable.counters())}.dump()));
  digest.Add(std::as_bytes(std::span(found)));
  for (const std::vector<std::byte>& column : values) digest.Add(column);
  return digest.value();
}

}  // namespace

Status RowChecker::CheckSome() {
  if (names_.empty()) {
    const uint64_t position = state_.commit_order().ledger().Latest().position;
    if (std::exchange(quiet_position_, position) == position) return OkStatus();
    for (const VariablePtr& variable : state_.catalog().All()) names_.push_back(variable->name);
  }
  for (; !names_.empty(); names_.pop_back(), next_hash_ = 0) {
    if (const VariablePtr variable = state_.catalog().Find(names_.back())) return Check(variable);
  }
  return OkStatus();
}

Status RowChecker::Check(const VariablePtr& variable) {
  Table& table = *variable->table;
  const PartitionRange range = state_.tiers().routes().range();
  const size_t limit = std::clamp<size_t>(kMostBytes / table.record_bytes(), 2, kMostRows);
  Records rows(table.record_bytes());
  std::optional<uint64_t> next = std::max(next_hash_, range.first_hash());
  const auto finished = [&] { return !next || *next > range.last_hash(); };
  while (!finished() && rows.size() <= limit / 2) {
    ASSIGN_OR_RETURN(next, table.Scan(*next, limit - rows.size(), rows));
  }
  next_hash_ = finished() ? 0 : *next;
  if (finished()) names_.pop_back();

  const std::vector<Key> keys = KeysOf(rows);
  // This brings the rows into memory, so that no write waits for the disk.
  if (table.spilled()) RETURN_IF_ERROR(DigestOf(*variable, keys).status());
  const auto hold = state_.HoldWrites(Scope::value_type{variable->name});
  ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(*variable, keys));
  const WriteOp op{WriteKind::kAdd, variable->name, keys};
  const Status logged = state_.LogNote({{"note", "check"}, {"digest", Hex(digest)}}, {&op, 1},
                                       [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
                                         return variable->retired ? Stale("") : OkStatus();
                                       });
  if (logged.ok() && quiet_position_ != UINT64_MAX) ++quiet_position_;
  return IsStale(logged) ? OkStatus() : logged;
}

Status CompareRows(StoreState& state, const Json& note, const LogRecord& record) {
  const WriteOp& op = record.ops.at(0);
  if (const VariablePtr variable = state.catalog().Find(op.variable)) {
    ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(*variable, op.keys));
    if (digest == FromHex(note.at("digest"))) return OkStatus();
  }
  return InVariable(DataLoss("its rows differ from the primary's"), op.variable);
}

}  // namespace sparsekv
