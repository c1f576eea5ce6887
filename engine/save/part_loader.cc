#include "engine/save/part_loader.h"

#include <deque>
#include <future>

#include "accessor/row_converter.h"
#include "engine/save/part_file.h"
#include "engine/variable/bulk_rows.h"

namespace sparsekv {
namespace {

// An upper bound on the number of full rows. A key may be in several layers.
uint64_t FullRows(const SavedVariable& saved) {
  uint64_t rows = 0;
  for (const Layer& layer : saved.layers) {
    for (const Part& part : layer.parts) rows += part.row_kind == RowKind::kFull ? part.rows : 0;
  }
  return std::min(rows, saved.rows);
}

bool ShouldIngestSaved(const SavedVariable& saved, const Variable& variable) {
  const Table& table = *variable.table;
  const double share = static_cast<double>(table.tiers().routes().range().size()) / kPartitions;
  const auto full =
      static_cast<double>(variable.accessor.spec().accessor ? FullRows(saved) : saved.rows);
  const double others = static_cast<double>(saved.rows + saved.waiting_keys) - full;
  return ShouldIngest(table, share * full, share * others);
}

Status Erase(const PartSource& source, const PartLoading& how, std::span<const Key> keys,
             Table& table) {
  RETURN_IF_ERROR(EraseRows(table, keys, how.over_disk_rows));
  if (source.erasures == nullptr) return OkStatus();
  return PutRows(*source.erasures, keys, [](size_t, std::byte*) { return RowKind::kFull; });
}

}  // namespace

PartSource PartSource::In(const Files& files, const Path& directory, RowProgress progress) {
  return {files, [directory](const std::string& name) { return directory / name; },
          std::move(progress)};
}

std::vector<const Part*> PartsToLoad(const SavedVariable& saved, const PartLoading& how,
                                     PartitionRange range) {
  std::vector<const Part*> parts;
  for (const Layer& layer : saved.layers) {
    for (const bool erased : {true, false}) {
      for (const Part& part : layer.parts) {
        if (how.weights_only && part.row_kind == RowKind::kWaiting) continue;
        if (part.erased() == erased && (how.key_offset != 0 || part.partitions.Overlaps(range)))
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
  const Layout layout(saved.spec);
  const bool ingest = !how.over_disk_rows && ShouldIngestSaved(saved, *variable);
  const size_t first_layer_parts = PartsToLoad({.layers = {saved.layers[0]}}, how, range).size();

  if (!ingest && !how.over_disk_rows)
    variable->table->ExpectRows(FullRows(saved) / kPartitions * range.size());

  // While one part is applied, the next ones are read and checked.
  const size_t ahead = source.files.transfers();
  std::vector<PartReader> readers(ahead + 1);
  Mutex replay_mutex;
  const auto read = [&](size_t i) -> Status {
    const Part& part = *parts[i];
    PartReader& reader = readers[i % readers.size()];
    ASSIGN_OR_RETURN(const Path path, source.locate(part.file.name));
    RETURN_IF_ERROR(reader.Read(source.files, path, part, layout));
    if (source.replay_parts != nullptr) {
      const MutexLock lock(replay_mutex);
      RETURN_IF_ERROR(source.replay_parts->Add(part.file.name, reader.contents()));
    }
    reader.Select(how.key_offset, range);
    return OkStatus();
  };
  std::deque<std::future<Status>> reading;
  const auto start_reading = [&](size_t i) {
    if (i < parts.size()) reading.push_back(std::async(std::launch::async, read, i));
  };
  const RowConverter converter(saved.spec, variable->accessor, RowConverter::Keep::kWeightsOnly,
                               variable->clock, how.leniency);
  std::vector<std::byte> saved_row(layout.payload_bytes);
  for (size_t i = 0; i < ahead; ++i) start_reading(i);
  for (size_t i = 0; i < parts.size(); ++i) {
    RETURN_IF_ERROR(reading.front().get());
    reading.pop_front();
    start_reading(i + ahead);
    const PartReader& reader = readers[i % readers.size()];
    const auto fill = [&](size_t row, std::byte* payload) {
      if (!how.weights_only) return reader.Fill(row, payload);
      return converter.Convert(reader.Fill(row, saved_row.data()), saved_row.data(), payload);
    };
    // IngestRows takes only keys that the table lacks, and only the first layer guarantees that.
    const bool is_new = i < first_layer_parts;
    Table& table = *variable->table;
    RETURN_IF_ERROR(parts[i]->erased() ? Erase(source, how, reader.keys(), table)
                    : ingest && is_new ? IngestRows(table, reader.keys(), fill)
                                       : PutRows(table, reader.keys(), fill, how.over_disk_rows));
    RETURN_IF_ERROR(source.progress(reader.keys().size()));
  }
  return OkStatus();
}

}  // namespace sparsekv
