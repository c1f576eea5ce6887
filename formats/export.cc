// Exports a variable to a user's file, from a store or straight from a save.
#include <numeric>

#include "accessor/dense.h"
#include "base/interrupt.h"
#include "base/scratch_directory.h"
#include "engine/engine.h"
#include "engine/save/part_file.h"
#include "engine/save/save_directory.h"
#include "formats/repeat_finder.h"
#include "formats/tables/names.h"
#include "formats/transfer.h"

namespace sparsekv {
namespace {

Status ExportDense(Store& store, const std::string& name, const std::string& path,
                   const FileOptions& options) {
  if (!options.names.empty() || options.paddle_shards)
    return InvalidArgument("variable \"{}\" is dense, so --names and --shards do not apply", name);
  const FileKind kind = options.kind;
  const bool named_npy = LowerCase(path).ends_with(".npy") || LowerCase(path).ends_with(".npy.gz");
  if (kind == FileKind::kDetect ? !named_npy : kind != FileKind::kNpy)
    return InvalidArgument("variable \"{}\" is dense, so it can only be written as .npy", name);
  ASSIGN_OR_RETURN(const DenseVariable variable, store.Dense(name));
  std::vector<float> values(ElementCount(variable.shape()));
  RETURN_IF_ERROR(variable.Pull(values));
  return WriteDenseNpy(path, variable.shape(), values);
}

// Returns the next batch of rows, or nullopt at the end. Both arguments list the same columns: a
// store's Scan needs their names, and a save's parts need their indexes and sizes.
using NextBatch = absl::FunctionRef<StatusOr<std::optional<ScanBatch>>(
    std::span<const std::string>, std::span<const ColumnPlace>)>;

// Pass `exact` if the source cannot change during the export. Finding other than `expected_rows`
// rows is then an error.
StatusOr<Transfer> WriteRows(const VariableSpec& spec, uint64_t expected_rows, bool exact,
                             NextBatch next, const std::string& path,
                             const TransferOptions& options) {
  ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::In(options.file.scratch));
  FileOptions file = options.file;
  file.scratch = scratch->path();
  ASSIGN_OR_RETURN(const auto writer, OpenWriter(path, spec, file));
  const std::vector<std::string> names = writer->columns();
  std::vector<ColumnPlace> places;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(places.emplace_back(), FindColumn(ColumnsOf(spec), name));
  }
  Transfer result{.spec = spec};
  for (;;) {
    RETURN_IF_ERROR(CheckInterrupt());
    ASSIGN_OR_RETURN(const std::optional<ScanBatch> batch, next(names, places));
    if (!batch) break;
    for (size_t i = 0; i < places.size(); ++i) {
      if (batch->columns[i].size() != batch->keys.size() * places[i].bytes)
        return Aborted("the variable was replaced during the dump");
    }
    RETURN_IF_ERROR(writer->Write(*batch));
    result.rows += batch->keys.size();
    options.progress(result.rows, static_cast<double>(result.rows) /
                                      static_cast<double>(std::max<uint64_t>(expected_rows, 1)));
  }
  if (exact && result.rows != expected_rows)
    return DataLoss("found {} of the variable's {} rows", result.rows, expected_rows);
  RETURN_IF_ERROR(writer->Finish());
  return result;
}

// Writes the rows of the next batch of names, in their order, and returns those rows' keys. At the
// end of the names, returns nullopt.
StatusOr<std::optional<std::vector<Key>>> WriteNextNames(Store& store,
                                                         const VariableStats& variable,
                                                         NameReader& reader, TableWriter& writer) {
  const size_t row_bytes = variable.spec.dim * sizeof(float);
  std::vector<std::string> names;
  std::vector<Key> keys;
  for (size_t bytes = 0; bytes < 4 * kMiB && keys.size() < 65536;) {
    std::string_view name;
    ASSIGN_OR_RETURN(const bool more, reader.Next(name));
    if (!more) break;
    keys.push_back(HashText(names.emplace_back(name)));
    bytes += row_bytes + name.size();
  }
  if (keys.empty()) return std::nullopt;
  std::vector<std::byte> weights(keys.size() * row_bytes);
  std::vector<uint8_t> found(keys.size());
  const ReadOp read{
      .variable = variable.name, .keys = keys, .columns = {{kWeights, weights}}, .found = found};
  RETURN_IF_ERROR(store.Read({&read, 1}));
  ScanBatch batch{.columns = {{}}};
  std::vector<std::string> found_names;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i] == 0 && writer.has_names()) continue;
    if (found[i] == 0) {
      return InvalidArgument(
          "{}: the name {} has no row, and this format needs a row for each name",
          reader.lines().path(), Excerpt(names[i]));
    }
    batch.keys.push_back(keys[i]);
    const Bytes row = Bytes(weights).subspan(i * row_bytes, row_bytes);
    batch.columns[0].insert(batch.columns[0].end(), row.begin(), row.end());
    found_names.push_back(std::move(names[i]));
  }
  RETURN_IF_ERROR(writer.WriteNamed(batch, found_names));
  return std::move(batch.keys);
}

StatusOr<Transfer> WriteNamedRows(Store& store, const VariableStats& variable,
                                  const std::string& path, const TransferOptions& options) {
  if (std::error_code ignored; std::filesystem::equivalent(path, options.file.names, ignored))
    return InvalidArgument("{} has the names, so the dump cannot go there", path);
  StatusOr<NameReader> names = NameReader::Open(options.file.names);
  RETURN_IF_ERROR(
      WithContext(names.status(), "a store keeps only hashes, so --names must list the texts"));
  ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::In(options.file.scratch));
  FileOptions file = options.file;
  file.scratch = scratch->path();
  ASSIGN_OR_RETURN(const auto writer, OpenWriter(path, variable.spec, file));
  RepeatFinder repeats(scratch->path());
  Transfer result{.spec = variable.spec};
  for (;;) {
    RETURN_IF_ERROR(CheckInterrupt());
    ASSIGN_OR_RETURN(const auto keys, WriteNextNames(store, variable, *names, *writer));
    if (!keys) break;
    std::vector<uint64_t> places(keys->size());
    std::iota(places.begin(), places.end(), result.rows);
    RETURN_IF_ERROR(repeats.Add(*keys, places));
    result.rows += keys->size();
    options.progress(result.rows, ShareOfFile(file.names, names->lines().bytes_read()));
  }
  ASSIGN_OR_RETURN(const std::vector<bool> repeated, repeats.MarkAll());
  const uint64_t named = result.rows - std::count(repeated.begin(), repeated.end(), true);
  if (named < variable.rows) {
    return InvalidArgument("{} of the variable's {} rows have no name in {}; add their texts to it",
                           variable.rows - named, variable.rows, file.names);
  }
  result.unused_names = names->count() - result.rows;
  RETURN_IF_ERROR(writer->Finish());
  return result;
}

ScanBatch ColumnsOfPart(const PartReader& part, const Accessor& accessor, int64_t clock,
                        std::span<const ColumnPlace> places) {
  ScanBatch batch{{part.keys().begin(), part.keys().end()}};
  for (const ColumnPlace& place : places)
    batch.columns.emplace_back(batch.keys.size() * place.bytes);
  std::vector<std::byte> payload(accessor.layout().payload_bytes);
  for (size_t row = 0; row < batch.keys.size(); ++row) {
    const RowKind row_kind = part.Fill(row, payload.data());
    for (size_t i = 0; i < places.size(); ++i)
      accessor.Read(places[i].index, clock, row_kind, payload.data(),
                    &batch.columns[i][row * places[i].bytes]);
  }
  return batch;
}

}  // namespace

StatusOr<Transfer> Export(Store& store, const std::string& name, const std::string& path,
                          const TransferOptions& options) {
  RETURN_IF_ERROR(CheckLocalPath(path));
  ASSIGN_OR_RETURN(const StoreStats stats, store.Stats(name));
  const VariableStats& variable = stats.variables[0];
  if (variable.spec.shape) {
    RETURN_IF_ERROR(ExportDense(store, name, path, options.file));
    return Transfer{.spec = variable.spec};
  }
  if (!options.file.names.empty()) return WriteNamedRows(store, variable, path, options);
  ScanCursor cursor;
  const auto next = [&](auto names, auto) -> StatusOr<std::optional<ScanBatch>> {
    if (cursor.done) return std::nullopt;
    return store.Scan(name, names, cursor);
  };
  const auto* engine = dynamic_cast<const Engine*>(&store);
  const bool is_copy =
      engine != nullptr && engine->options().source && !engine->options().source->follow;
  return WriteRows(variable.spec, variable.rows, is_copy, next, path, options);
}

StatusOr<std::optional<Transfer>> ExportFromParts(const std::string& save, const std::string& name,
                                                  const std::string& path,
                                                  const TransferOptions& options) {
  ASSIGN_OR_RETURN(const auto directory, SaveDirectory::Resolve(Files(), std::nullopt, save));
  ASSIGN_OR_RETURN(Manifest manifest, directory.Read());
  if (!manifest.variables.contains(name)) return NoSuchVariable(name, manifest.variables);
  SavedVariable& saved = manifest.variables[name];
  if (saved.layers.size() != 1 || saved.spec.shape || !options.file.names.empty())
    return std::nullopt;
  std::erase_if(saved.layers[0].parts, [](const Part& part) {
    return part.erased() || part.row_kind == RowKind::kWaiting;
  });
  std::span<const Part> parts = saved.layers[0].parts;
  const Accessor accessor(saved.spec, saved.stored_seed);
  PartReader reader;
  const auto next = [&](auto, auto places) -> StatusOr<std::optional<ScanBatch>> {
    if (parts.empty()) return std::nullopt;
    const Part& part = std::exchange(parts, parts.subspan(1)).front();
    ASSIGN_OR_RETURN(const Path file, directory.Locate(part.file.name));
    RETURN_IF_ERROR(reader.Read(directory.files(), file, part, accessor.layout()));
    return ColumnsOfPart(reader, accessor, saved.counters.clock, places);
  };
  return WriteRows(saved.spec, saved.rows, saved.rows_exact, next, path, options);
}

}  // namespace sparsekv
