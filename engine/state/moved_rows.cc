#include "engine/state/moved_rows.h"

#include <nlohmann/json.hpp>

#include "engine/variable/bulk_rows.h"

namespace sparsekv {
namespace {

constexpr std::string_view kMovedRows = R"({"moved":"rows"})";

// Calls `move` with each slice of each owner's keys, and their places in `keys`.
Status Split(const Table& table, std::span<const Key> keys, const Routes& shares,
             absl::FunctionRef<Status(size_t share, std::span<const Key>, Entries)> move) {
  ASSIGN_OR_RETURN(const KeyBatch batch, KeyBatch::Group(keys, shares));
  std::vector<Key> slice;
  for (size_t share = 0; share < batch.groups(); ++share) {
    for (Entries rest = batch.group(share); !rest.empty(); rest = rest.subspan(slice.size())) {
      slice.resize(std::min(rest.size(), KeysPerSlice(table)));
      for (size_t i = 0; i < slice.size(); ++i) slice[i] = rest[i].key;
      RETURN_IF_ERROR(move(share, slice, rest.first(slice.size())));
    }
  }
  return OkStatus();
}

Status CheckRows(const WriteOp& op, RecordSizes sizes) {
  const Status malformed = DataLoss("a record of moved rows is malformed");
  if (op.keys.empty() || op.columns.size() != 2 || op.columns[0].bytes.size() != op.keys.size())
    return malformed;
  const auto has_width = [&](size_t record_bytes) {
    return op.columns[1].bytes.size() == op.keys.size() * (record_bytes - sizeof(Row));
  };
  const bool is_wide = has_width(sizes.full_bytes);
  const auto fits = [&](std::byte byte) {
    const auto kind = static_cast<RowKind>(byte);
    if (kind == RowKind::kFull) return is_wide;
    return sizes.has_short_rows() && (kind == RowKind::kShort || kind == RowKind::kWaiting);
  };
  return (is_wide || has_width(sizes.short_bytes)) && std::ranges::all_of(op.columns[0].bytes, fits)
             ? OkStatus()
             : malformed;
}

Status ReplayRows(StoreState& state, const WriteOp& op) {
  ASSIGN_OR_RETURN(const VariablePtr variable, state.catalog().Get(op.variable));
  Table& table = *variable->table;
  const auto take_turn = [&]() -> StatusOr<uint64_t> {
    uint64_t turn = 0;
    RETURN_IF_ERROR(
        state.commit_order().Commit({}, OkStatus, [&] { turn = table.TakeTurn(); }).status());
    return turn;
  };
  if (op.kind == WriteKind::kErase) return WriteSlice(table, op.keys, nullptr, false, take_turn);

  RETURN_IF_ERROR(CheckRows(op, table.on_disk().sizes));
  const Bytes kinds = op.columns[0].bytes;
  const Bytes payloads = op.columns[1].bytes;
  const size_t width = payloads.size() / op.keys.size();
  const size_t padding = table.record_bytes() - sizeof(Row) - width;
  const auto copy = [&](size_t i, std::byte* payload) {
    CopyRow(payload, payloads.data() + i * width, width);
    if (padding != 0) std::memset(payload + width, 0, padding);
    return static_cast<RowKind>(kinds[i]);
  };
  const RowFiller fill = copy;
  return WriteSlice(table, op.keys, &fill, false, take_turn);
}

Status ReplayState(StoreState& state, const Json& change) {
  std::vector<std::pair<VariablePtr, Counters>> counters;
  for (const auto& [name, values] : change.at("counters").items()) {
    ASSIGN_OR_RETURN(VariablePtr variable, state.catalog().Get(name));
    counters.emplace_back(std::move(variable), DecodeCounters(values));
  }
  const ClusterRecord cluster = DecodeCluster(change.at("cluster"));
  const auto adopt = [&] {
    for (const auto& [variable, values] : counters) variable->SetCounters(values);
    state.SetCluster(cluster);
    state.commit_order().ledger().Adopt(change.at("ledger"));
  };
  return state.commit_order().Commit({}, OkStatus, adopt).status();
}

}  // namespace

Status MoveRows(const Variable& variable, const Records& rows, const Routes& shares,
                MovedRecordSink sink) {
  const size_t width = rows.record_bytes() - sizeof(Row);
  const size_t most_rows = std::min(rows.size(), KeysPerSlice(*variable.table));
  const Buffer<std::byte> kinds(most_rows);
  const Buffer<std::byte> payloads(most_rows * width);
  const auto move = [&](size_t share, std::span<const Key> keys, Entries entries) {
    for (size_t i = 0; i < entries.size(); ++i) {
      const Row& row = rows[entries[i].position];
      kinds[i] = static_cast<std::byte>(row.row_kind());
      CopyRow(payloads.data() + i * width, row.payload(), width);
    }
    const WriteOp op{WriteKind::kAssign,
                     variable.name,
                     keys,
                     {{"kinds", kinds.span().first(keys.size())},
                      {"payloads", payloads.span().first(keys.size() * width)}}};
    return sink(share, EncodedRecord({}, kMovedRows, {&op, 1}));
  };
  return Split(*variable.table, KeysOf(rows), shares, move);
}

Status MoveErasures(const Variable& variable, std::span<const Key> keys, const Routes& shares,
                    MovedRecordSink sink) {
  return Split(*variable.table, keys, shares,
               [&](size_t share, std::span<const Key> slice, Entries) {
                 const WriteOp op{WriteKind::kErase, variable.name, slice};
                 return sink(share, EncodedRecord({}, kMovedRows, {&op, 1}));
               });
}

std::string EncodeMovedState(const std::map<std::string, Counters>& counters, Json ledger,
                             const ClusterRecord& cluster) {
  Json change{{"moved", "state"},
              {"counters", Json::object()},
              {"ledger", std::move(ledger)},
              {"cluster", Encode(cluster)}};
  for (const auto& [name, values] : counters) change["counters"][name] = Encode(values);
  return change.dump();
}

// These records are only ever replayed, so their commits log nothing.
Status ReplayMoved(StoreState& state, const Json& change, const LogRecord& record) {
  return change.at("moved") == "state" ? ReplayState(state, change)
                                       : ReplayRows(state, record.ops.at(0));
}

}  // namespace sparsekv
