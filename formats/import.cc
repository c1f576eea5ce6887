// Imports a user's file. The file is first converted to a save, which a store then loads
// atomically, so a bad line late in the file changes nothing.
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "accessor/dense.h"
#include "base/interrupt.h"
#include "base/scratch_directory.h"
#include "formats/repeat_finder.h"
#include "formats/transfer.h"
#include "formats/variable_draft.h"

namespace sparsekv {
namespace {

// What an import must know of the variable that it replaces. `spec` is unset if there is none.
struct ExistingVariable {
  std::optional<VariableSpec> spec;
  Counters counters;  // Only the clock is kept.
  uint32_t servers = 1;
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

bool HasColumn(Schema schema, const Column& column) {
  return std::ranges::count(schema.columns, column) != 0;
}

// An assign of `count` rows from `first` on, with those of the file's columns that `schema` has.
WriteOp AssignOf(const FileRows& rows, const FileContents& file, Schema schema, size_t first,
                 size_t count) {
  WriteOp assign{WriteKind::kAssign, "", std::span(rows.keys).subspan(first, count)};
  for (size_t i = 0; i < file.columns.size(); ++i) {
    if (!HasColumn(schema, file.columns[i])) continue;
    const size_t bytes = file.columns[i].row_bytes();
    assign.columns.push_back(
        {file.columns[i].name, Bytes(rows.columns[i]).subspan(first * bytes, count * bytes)});
  }
  return assign;
}

Status CheckRows(const TableReader& reader, const FileRows& rows, Schema schema) {
  // Check the whole batch at once. Only if that fails is each row checked, to name the bad one.
  const Status checked =
      CheckValues(AssignOf(rows, reader.contents(), schema, 0, rows.keys.size()), schema);
  for (size_t i = 0; !checked.ok() && i < rows.keys.size(); ++i) {
    const Status row = CheckValues(AssignOf(rows, reader.contents(), schema, i, 1), schema);
    RETURN_IF_ERROR(WithContext(row, reader.Where(rows.places[i])));
  }
  return checked;
}

// Passes each batch of the file to `take`, once its values have been checked.
Status ReadAll(TableReader& reader, Schema schema, const TransferOptions& options,
               absl::FunctionRef<Status(FileRows&)> take) {
  uint64_t count = 0;
  for (FileRows rows;;) {
    RETURN_IF_ERROR(CheckInterrupt());
    rows.Clear(reader.contents().columns.size());
    RETURN_IF_ERROR(reader.Read(rows));
    if (rows.keys.empty()) return OkStatus();
    RETURN_IF_ERROR(CheckRows(reader, rows, schema));
    RETURN_IF_ERROR(take(rows));
    options.progress(count += rows.keys.size(), reader.share_read());
  }
}

Status AddRows(const FileRows& rows, const FileContents& file, VariableDraft& draft) {
  return draft.Add(AssignOf(rows, file, draft.schema(), 0, rows.keys.size()));
}

Status CopyDistinctRows(TableReader& reader, VariableDraft& draft, const Path& scratch,
                        const TransferOptions& options) {
  RepeatFinder repeats(scratch);
  RETURN_IF_ERROR(ReadAll(reader, draft.schema(), options, [&](FileRows& rows) {
    RETURN_IF_ERROR(AddRows(rows, reader.contents(), draft));
    return repeats.Add(rows.keys, rows.places);
  }));
  ASSIGN_OR_RETURN(const auto repeat, repeats.Find());
  if (!repeat) return OkStatus();
  return InvalidArgument(
      "{}: its key is repeated from {}; to load each key's first row, use --keep-first",
      reader.Where(repeat->second_place), reader.Where(repeat->first_place));
}

// Copies each key's first row, and returns how many rows that leaves out. The repeats are known
// only at the end of the file, so the rows wait in a spool until then.
StatusOr<uint64_t> CopyFirstRows(TableReader& reader, VariableDraft& draft, const Path& scratch,
                                 const TransferOptions& options) {
  const std::vector<Column>& columns = reader.contents().columns;
  size_t row_bytes = sizeof(Key);
  for (const Column& column : columns) row_bytes += column.row_bytes();
  RepeatFinder repeats(scratch);
  Spool spool(scratch);
  std::vector<std::byte> packed;
  RETURN_IF_ERROR(ReadAll(reader, draft.schema(), options, [&](FileRows& rows) {
    std::iota(rows.places.begin(), rows.places.end(), spool.size() / row_bytes);
    packed.resize(rows.keys.size() * row_bytes);
    for (size_t i = 0; i < rows.keys.size(); ++i) {
      std::byte* out = std::ranges::copy(BytesOf(rows.keys[i]), &packed[i * row_bytes]).out;
      for (size_t j = 0; j < columns.size(); ++j)
        out =
            std::copy_n(&rows.columns[j][i * columns[j].row_bytes()], columns[j].row_bytes(), out);
    }
    RETURN_IF_ERROR(spool.Append(packed));
    return repeats.Add(rows.keys, rows.places);
  }));
  ASSIGN_OR_RETURN(const std::vector<bool> repeated, repeats.MarkAll());
  uint64_t number = 0;
  FileRows rows;
  RETURN_IF_ERROR(spool.Replay((kMiB / row_bytes + 1) * row_bytes, [&](Bytes piece) {
    rows.Clear(columns.size());
    for (size_t at = 0; at < piece.size(); at += row_bytes, ++number) {
      if (number < repeated.size() && repeated[number]) continue;
      rows.keys.push_back(LoadUnaligned<Key>(&piece[at]));
      const std::byte* in = &piece[at + sizeof(Key)];
      for (size_t j = 0; j < columns.size(); in += columns[j++].row_bytes())
        rows.columns[j].insert(rows.columns[j].end(), in, in + columns[j].row_bytes());
    }
    return AddRows(rows, reader.contents(), draft);
  }));
  return number - draft.rows();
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
  const FileContents& given = reader->contents();
  options.describe(given.dense ? given.description
                               : fmt::format("{}, dim {}", given.description, given.dim()));
  if (reader->contents().dense ||
      (reader->contents().shape && existing.spec && existing.spec->shape)) {
    ASSIGN_OR_RETURN(reader, DenseFileReader::Of(*reader, name, existing));
  }
  StatusOr<VariableSpec> spec = ChooseSpec(reader->contents(), existing);
  if (spec.ok() && options.adjust) spec = options.adjust(*spec);
  RETURN_IF_ERROR(InVariable(spec.status(), name));

  const SavedVariable empty{
      .spec = *spec, .stored_seed = StoredSeed(*spec, name), .counters = existing.counters};
  ASSIGN_OR_RETURN(const auto draft,
                   VariableDraft::Begin(directory, name, empty, existing.servers));
  Transfer result{.spec = *spec};
  // Published vocabularies have repeated tokens. A repeated id more often means a wrong column.
  if (file.keep_first || file.key_kind() == KeyKind::kText) {
    ASSIGN_OR_RETURN(result.repeats, CopyFirstRows(*reader, *draft, scratch, options));
  } else {
    RETURN_IF_ERROR(CopyDistinctRows(*reader, *draft, scratch, options));
  }
  RETURN_IF_ERROR(draft->Commit());
  result.rows = draft->rows();
  for (const Column& column : reader->contents().columns) {
    if (!HasColumn(draft->schema(), column)) result.left_out.push_back(column.name);
  }
  return result;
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
  RETURN_IF_ERROR(CheckName(name));
  ASSIGN_OR_RETURN(const StoreStats stats, store.Stats());
  ExistingVariable existing{.servers = stats.servers};
  for (const VariableStats& variable : stats.variables) {
    if (variable.name != name) continue;
    existing.spec = variable.spec;
    existing.counters = {.clock = variable.clock, .clock_is_set = variable.clock_is_set};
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
