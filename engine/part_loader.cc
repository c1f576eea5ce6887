#include "engine/part_loader.h"

#include <future>

#include "engine/part_file.h"
#include "engine/row_write.h"

namespace sparsekv {
namespace {

// Keeps each write small against the smallest budget, and its rows in the CPU's cache.
constexpr size_t kWriteBytes = 1 * kMiB;
constexpr size_t kIndexBytesPerRow = 9;

// Rows that cannot stay in memory go to disk several times faster as sorted files than by eviction.
bool ShouldIngest(const SavedVariable& saved, Table& table) {
  Tiers& tiers = table.tiers();
  const double share = static_cast<double>(tiers.routes().range().size()) / kPartitions;
  const double bytes = share * static_cast<double>(saved.rows) *
                       static_cast<double>(table.record_bytes() + kIndexBytesPerRow);
  const double room =
      0.9 * static_cast<double>(tiers.pool().limit()) - static_cast<double>(tiers.pool().used());
  return tiers.disk() != nullptr && bytes > std::max<double>(room, kWriteBytes);
}

Status Ingest(const PartReader& part, std::span<const Column> columns, const Variable& variable,
              Records& rows) {
  rows.Resize(0);
  rows.Resize(part.keys().size());
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = {.key = part.keys()[i], .epoch = 0, .pins = 0, .heat = 0, .flags = 0};
    std::byte* out = rows[i].payload();
    variable.accessor.ResetState(out);
    for (size_t c = 0; c < columns.size(); ++c) {
      const size_t bytes = columns[c].row_bytes();
      std::memcpy(out, &part.column(c)[i * bytes], bytes);
      out += bytes;
    }
  }
  return variable.table->Ingest(rows);
}

// Without columns, erases the keys.
Status Write(const PartReader& part, std::span<const Column> columns, const VariablePtr& variable,
             bool over_disk_rows) {
  const size_t step = kWriteBytes / variable->table->record_bytes();
  for (size_t first = 0; first < part.keys().size(); first += step) {
    const size_t count = std::min(step, part.keys().size() - first);
    WriteOp op{columns.empty() ? WriteKind::kErase : WriteKind::kAssign, variable->name,
               part.keys().subspan(first, count)};
    for (size_t c = 0; c < columns.size(); ++c) {
      const size_t bytes = columns[c].row_bytes();
      op.columns.push_back({columns[c].name, part.column(c).subspan(first * bytes, count * bytes)});
    }
    RETURN_IF_ERROR(WriteUnlogged(variable, op, MergedWrite::Values::kAny, over_disk_rows));
  }
  return OkStatus();
}

}  // namespace

PartSource PartSource::In(const Files& files, const Path& directory) {
  return {files, [directory](const std::string& name) { return directory / name; }};
}

std::vector<const Part*> PartsToLoad(const SavedVariable& saved, const PartLoading& how,
                                     PartitionRange range) {
  std::vector<const Part*> parts;
  for (const Layer& layer : saved.layers) {
    for (const bool erased : {true, false}) {
      for (const Part& part : layer.parts) {
        if (part.erased == erased && (how.key_offset != 0 || part.partitions.Overlaps(range)))
          parts.push_back(&part);
      }
    }
  }
  return parts;
}

Status LoadParts(const PartSource& source, const SavedVariable& saved, const PartLoading& how,
                 const VariablePtr& variable) {
  const PartitionRange range = variable->table->tiers().routes().range();
  const std::vector<const Part*> parts = PartsToLoad(saved, how, range);
  const std::vector<Column> saved_columns = ColumnsOf(saved.spec);
  const auto wanted = std::span(saved_columns).first(how.weights_only ? 1 : saved_columns.size());
  const bool ingest = !how.over_disk_rows && ShouldIngest(saved, *variable->table);
  const size_t first_layer_parts = PartsToLoad({.layers = {saved.layers[0]}}, how, range).size();
  Records sorted(variable->table->record_bytes());
  if (!ingest && !how.over_disk_rows)
    variable->table->ExpectRows(saved.rows / kPartitions * range.size());

  // One part is read and checked while the one before it is applied.
  std::array<PartReader, 2> readers;
  const auto read = [&](size_t i) -> Status {
    if (i == parts.size()) return OkStatus();
    const Part& part = *parts[i];
    ASSIGN_OR_RETURN(const Path path, source.locate(part.file.name));
    RETURN_IF_ERROR(readers[i % 2].Read(
        source.files, path, part,
        std::span(saved_columns).first(part.erased ? 0 : saved_columns.size())));
    readers[i % 2].Select(how.key_offset, range);
    return source.kept != nullptr ? source.kept->Add(path, part.file) : OkStatus();
  };
  RETURN_IF_ERROR(read(0));
  for (size_t i = 0; i < parts.size(); ++i) {
    std::future<Status> next = std::async(std::launch::async, read, i + 1);
    const PartReader& reader = readers[i % 2];
    // Only the first layer's keys are sure to be new.
    const bool is_new = i < first_layer_parts;
    RETURN_IF_ERROR(parts[i]->erased   ? Write(reader, {}, variable, how.over_disk_rows)
                    : ingest && is_new ? Ingest(reader, wanted, *variable, sorted)
                                       : Write(reader, wanted, variable, how.over_disk_rows));
    RETURN_IF_ERROR(source.progress(reader.keys().size()));
    RETURN_IF_ERROR(next.get());
  }
  return OkStatus();
}

}  // namespace sparsekv
