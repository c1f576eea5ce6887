// Imports a user's file. The file is first converted to a save, which a store then loads
// atomically, so a bad line late in the file changes nothing.
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "accessor/dense.h"
#include "base/interrupt.h"
#include "base/scratch_directory.h"
#include "engine/request/requests.h"
#include "engine/save/part_file.h"
#include "engine/save/save_directory.h"
#include "formats/repeat_finder.h"
#include "formats/transfer.h"

namespace sparsekv {
namespace {

constexpr size_t kPartBytes = 8 * kMiB;
// Parts older than the last this many are dropped from the page cache. Only synced pages can be
// dropped, and by then most are.
constexpr size_t kCachedParts = 8;

// What an import keeps of the variable that it replaces. `spec` is unset if there is none.
struct ExistingVariable {
  std::optional<VariableSpec> spec;
  Counters counters;  // Only the clock is kept.
};

// Reads a whole file into memory, and presents its values as the blocks of a dense variable.
class DenseFileReader final : public TableReader {
 public:
  static ReaderOr Of(TableReader& source, const std::string& name,
                     const ExistingVariable& existing) {
    auto blocks = std::make_unique<DenseFileReader>();
    const FileContents& given = source.contents();
    FileRows& all = blocks->all_;
    all.Clear(given.columns.size());
    for (FileRows rows;;) {
      rows.Clear(given.columns.size());
      RETURN_IF_ERROR(source.Read(rows));
      if (rows.keys.empty()) break;
      for (size_t i = 0; i < rows.columns.size(); ++i)
        all.columns[i].insert(all.columns[i].end(), rows.columns[i].begin(), rows.columns[i].end());
      if (all.columns[0].size() > kMaxDenseElements * sizeof(float))
        return InvalidArgument("a dense variable may have {} elements at most", kMaxDenseElements);
    }
    const uint64_t count = all.columns[0].size() / sizeof(float);
    VariableSpec spec = DenseSpec(given.shape.value_or(Shape{count}),
                                  given.spec.value_or(VariableSpec()).optimizer);
    // A file that has no shape takes the existing variable's, if the numbers of elements match.
    if (const auto shape = existing.spec.value_or(spec).shape;
        !given.shape && shape && ElementCount(*shape) == count)
      spec.shape = shape;
    RETURN_IF_ERROR(Validate(spec));
    blocks->contents_ = {.columns = ColumnsOf(spec), .spec = spec};
    blocks->contents_.columns.resize(given.columns.size());
    all.keys = DenseBlocks({count}).KeysOf(name);
    all.places.resize(all.keys.size());
    std::iota(all.places.begin(), all.places.end(), 0);
    for (auto& column : all.columns) column.resize(all.keys.size() * spec.dim * sizeof(float));
    return blocks;
  }

  Status Read(FileRows& rows) override {
    if (!all_.keys.empty()) rows = std::exchange(all_, {});
    return OkStatus();
  }
  std::string Where(uint64_t place) const override {
    return fmt::format("block {} of the array", place);
  }
  double share_read() const override { return 1; }

 private:
  FileRows all_;
};

StatusOr<VariableSpec> ChooseSpec(const FileContents& file, const ExistingVariable& existing) {
  VariableSpec own = file.spec.value_or(VariableSpec{file.dim()});
  if (!existing.spec) return own;
  if (existing.spec->dim != own.dim || existing.spec->shape != own.shape) {
    const auto size = [](const VariableSpec& spec) {
      return spec.shape ? fmt::format("the shape ({})", fmt::join(*spec.shape, ", "))
                        : fmt::format("rows of dim {}", spec.dim);
    };
    return InvalidArgument("it has {}, and the file {}; drop it, or use another name",
                           size(*existing.spec), size(own));
  }
  return *existing.spec;
}

// Turns batches of a file's rows into the parts of a save.
class PartMaker {
 public:
  PartMaker(const TableReader& reader, SavedVariable& saved, PartWriter& parts, Path directory)
      : reader_(reader),
        saved_(saved),
        parts_(parts),
        directory_(std::move(directory)),
        accessor_(saved.spec, saved.stored_seed),
        records_(sizeof(Row) + accessor_.layout().payload_bytes) {
    const std::vector<Column>& given = reader.contents().columns;
    for (size_t i = 0; i < given.size(); ++i) {
      const auto column = std::ranges::find(accessor_.columns(), given[i]);
      if (column == accessor_.columns().end()) left_out_.push_back(given[i].name);
      if (column != accessor_.columns().end())
        kept_.emplace_back(i, column - accessor_.columns().begin());
    }
    records_.Reserve(kPartBytes / records_.record_bytes() + 1);
  }

  const std::vector<std::string>& left_out() const { return left_out_; }

  Status Add(const FileRows& rows) {
    // Check the whole batch at once. Only if that fails is each row checked, to name the bad one.
    const bool all_valid = Check(rows, 0, rows.keys.size()).ok();
    std::vector<ColumnValue> values(kept_.size());
    for (size_t i = 0; i < rows.keys.size(); ++i) {
      if (!all_valid)
        RETURN_IF_ERROR(WithContext(Check(rows, i, 1), reader_.Where(rows.places[i])));
      for (size_t j = 0; j < kept_.size(); ++j)
        values[j] = {kept_[j].second, ValuesOf(rows, kept_[j].first, i, 1).data()};
      records_.Resize(records_.size() + 1);
      Row& row = records_[records_.size() - 1] = {.key = rows.keys[i]};
      row.flags = static_cast<uint8_t>(
          accessor_.Assign({saved_.counters}, row.key, values, RowKind::kAbsent, row.payload()));
      if (records_.bytes() >= kPartBytes) RETURN_IF_ERROR(Flush());
    }
    saved_.rows += rows.keys.size();
    return OkStatus();
  }

  Status Flush() {
    RETURN_IF_ERROR(parts_.Write(accessor_.layout(), records_, saved_.layers[0]));
    records_.Resize(0);
    const std::vector<Part>& parts = saved_.layers[0].parts;
    for (; dropped_ + kCachedParts < parts.size(); ++dropped_)
      DropFromPageCache(directory_ / parts[dropped_].file.name);
    return OkStatus();
  }

 private:
  Bytes ValuesOf(const FileRows& rows, size_t column, size_t first, size_t count) const {
    const size_t bytes = reader_.contents().columns[column].row_bytes();
    return Bytes(rows.columns[column]).subspan(first * bytes, count * bytes);
  }

  Status Check(const FileRows& rows, size_t first, size_t count) const {
    WriteOp op{WriteKind::kAssign, "", std::span(rows.keys).subspan(first, count)};
    for (const auto& [column, index] : kept_)
      op.columns.push_back({accessor_.columns()[index].name, ValuesOf(rows, column, first, count)});
    return CheckValues(op, {accessor_.spec(), accessor_.columns()});
  }

  const TableReader& reader_;
  SavedVariable& saved_;
  PartWriter& parts_;
  const Path directory_;
  size_t dropped_ = 0;  // How many parts have been dropped from the page cache.
  const Accessor accessor_;
  Records records_;
  // For each column that is imported: its index in the file, and its index in the variable.
  std::vector<std::pair<size_t, size_t>> kept_;
  std::vector<std::string> left_out_;
};

Status CopyRows(TableReader& reader, PartMaker& maker, const Path& scratch,
                const TransferOptions& options) {
  RepeatFinder repeats(scratch);
  uint64_t count = 0;
  for (FileRows rows;;) {
    RETURN_IF_ERROR(CheckInterrupt());
    rows.Clear(reader.contents().columns.size());
    RETURN_IF_ERROR(reader.Read(rows));
    if (rows.keys.empty()) break;
    RETURN_IF_ERROR(maker.Add(rows));
    RETURN_IF_ERROR(repeats.Add(rows.keys, rows.places));
    options.progress(count += rows.keys.size(), reader.share_read());
  }
  ASSIGN_OR_RETURN(const auto repeat, repeats.Find());
  if (!repeat) return maker.Flush();
  return InvalidArgument("{}: its key is repeated from {}", reader.Where(repeat->second_place),
                         reader.Where(repeat->first_place));
}

StatusOr<Transfer> WriteSave(const SaveDirectory& directory, const std::string& name,
                             const std::string& path, const ExistingVariable& existing,
                             const Path& scratch, const TransferOptions& options) {
  FileOptions file = options.file;
  file.scratch = scratch;
  if (existing.spec && existing.spec->accessor && !file.rule) {
    file.rule = existing.spec->optimizer;
    file.embed_rule = existing.spec->accessor->embed_optimizer;
    file.dim = existing.spec->dim;
  }
  ASSIGN_OR_RETURN(std::unique_ptr<TableReader> reader, OpenReader(path, file));
  if (reader->contents().dense ||
      (reader->contents().shape && existing.spec && existing.spec->shape)) {
    ASSIGN_OR_RETURN(reader, DenseFileReader::Of(*reader, name, existing));
  }
  StatusOr<VariableSpec> spec = ChooseSpec(reader->contents(), existing);
  if (spec.ok() && options.adjust) spec = options.adjust(*spec);
  RETURN_IF_ERROR(InVariable(spec.status(), name));

  const uint64_t id = RandomId();
  ASSIGN_OR_RETURN(const auto draft, DraftSave::Begin(directory, id));
  SavedVariable saved{.spec = *spec,
                      .stored_seed = StoredSeed(*spec, name),
                      .counters = existing.counters,
                      .layers = {{id}}};
  PartWriter parts(directory.files(), directory.path(), SaveDirectory::PartPrefix(id, 0));
  PartMaker maker(*reader, saved, parts, directory.path());
  RETURN_IF_ERROR(CopyRows(*reader, maker, scratch, options));
  RETURN_IF_ERROR(parts.Finish());
  RETURN_IF_ERROR(draft->Commit({.variables = {{name, saved}}}));
  return Transfer{saved.rows, *spec, maker.left_out()};
}

}  // namespace

StatusOr<Transfer> ImportToSave(const std::string& save, const std::string& name,
                                const std::string& path, const TransferOptions& options) {
  RETURN_IF_ERROR(CheckName(name));
  ASSIGN_OR_RETURN(const SaveDirectory directory,
                   SaveDirectory::Resolve(Files(), std::nullopt, save));
  ASSIGN_OR_RETURN(const bool existed, Files().Exists(directory.path()));
  ASSIGN_OR_RETURN(const Manifest manifest, directory.ReadOrEmpty());
  ExistingVariable existing;
  if (const auto old = manifest.variables.find(name); old != manifest.variables.end())
    existing = {old->second.spec, old->second.counters.OnlyClock()};
  ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::In(options.file.scratch));
  StatusOr<Transfer> result = WriteSave(directory, name, path, existing, scratch->path(), options);
  std::error_code ignored;
  if (!result.ok() && !existed) remove(directory.path(), ignored);
  return result;
}

StatusOr<Transfer> Import(Store& store, const std::string& name, const std::string& path,
                          const TransferOptions& options) {
  ExistingVariable existing;
  if (const StatusOr<StoreStats> stats = store.Stats(name); stats.ok()) {
    const VariableStats& variable = stats->variables[0];
    existing = {variable.spec, {.clock = variable.clock, .clock_is_set = variable.clock_is_set}};
  } else if (!absl::IsNotFound(stats.status())) {
    return stats.status();
  }
  ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::In(options.file.scratch));
  ASSIGN_OR_RETURN(const SaveDirectory directory,
                   SaveDirectory::Resolve(Files(), std::nullopt, scratch->path() / "save"));
  ASSIGN_OR_RETURN(Transfer result,
                   WriteSave(directory, name, path, existing, scratch->path(), options));
  const auto progress = [&](uint64_t rows) {
    options.progress(
        rows, static_cast<double>(rows) / static_cast<double>(std::max<uint64_t>(result.rows, 1)));
    return true;
  };
  RETURN_IF_ERROR(store.Load(name, directory.path(), {.progress = progress, .upload = true}));
  return result;
}

}  // namespace sparsekv
