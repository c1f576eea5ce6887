#include "engine/row_read.h"

#include <algorithm>

namespace sparsekv {
namespace {

constexpr size_t kScanBytes = 8 * kMiB;

void FillUnknown(const Accessor& accessor, const ReadOp& op, std::span<const Extract> extracts,
                 std::span<const uint32_t> unknown) {
  if (extracts.empty() || unknown.empty()) return;
  std::vector<std::byte> payload(accessor.payload_bytes());
  for (const uint32_t position : unknown) {
    if (op.missing == Missing::kInit) accessor.Initialize(op.keys[position], payload.data());
    for (const Extract& extract : extracts) {
      std::memcpy(extract.out + position * extract.bytes, &payload[extract.offset], extract.bytes);
    }
  }
}

}  // namespace

Status ReadRows(const Variable& variable, const ReadOp& op, RequestSize& size) {
  ASSIGN_OR_RETURN(const auto places, CheckRead(op, variable.schema(), size));
  std::vector<Extract> extracts(places.size());
  for (size_t i = 0; i < places.size(); ++i)
    extracts[i] = {places[i].offset, places[i].bytes, op.columns[i].bytes.data()};
  std::vector<uint32_t> unknown;
  RETURN_IF_ERROR(InVariable(variable.table->Read(op.keys, extracts, unknown), variable.name));
  FillUnknown(variable.accessor, op, extracts, unknown);
  if (op.found.empty()) return OkStatus();
  std::fill(op.found.begin(), op.found.end(), 1);
  for (const uint32_t position : unknown) op.found[position] = 0;
  return OkStatus();
}

StatusOr<ScanBatch> ScanRows(const Variable& variable, std::span<const std::string> columns,
                             ScanCursor& cursor) {
  std::vector<ColumnPlace> places;
  for (const std::string& name : columns) {
    const StatusOr<ColumnPlace> place = FindColumn(variable.accessor.columns(), name);
    RETURN_IF_ERROR(InVariable(place.status(), variable.name));
    if (std::count(columns.begin(), columns.end(), name) > 1) {
      return InVariable(InvalidArgument("{} is given twice", name), variable.name);
    }
    places.push_back(*place);
  }

  Table& table = *variable.table;
  const PartitionRange range = table.tiers().routes().range();
  const size_t limit = kScanBytes / table.record_bytes();
  Records rows(table.record_bytes());
  std::optional<uint64_t> next = std::max(cursor.position, range.first_hash());
  const auto finished = [&] { return cursor.done || !next || *next > range.last_hash(); };
  while (!finished() && rows.size() <= limit / 2) {
    ASSIGN_OR_RETURN(next, table.Scan(next.value_or(0), limit - rows.size(), rows));
  }
  cursor = {next.value_or(0), finished()};

  ScanBatch batch{.keys = std::vector<Key>(rows.size())};
  for (size_t i = 0; i < rows.size(); ++i) batch.keys[i] = rows[i].key;
  for (const ColumnPlace& place : places) {
    std::byte* out = batch.columns.emplace_back(rows.size() * place.bytes).data();
    for (size_t i = 0; i < rows.size(); ++i)
      std::memcpy(out + i * place.bytes, rows[i].payload() + place.offset, place.bytes);
  }
  return batch;
}

}  // namespace sparsekv
