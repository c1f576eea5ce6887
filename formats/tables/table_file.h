// The interfaces for reading and writing a table file: one variable's rows in another system's
// format. docs/files.md describes the formats, and formats/file_kinds.h chooses among them.
#pragma once

#include <fmt/format.h>

#include <map>

#include "formats/text/fields.h"
#include "formats/text/input.h"
#include "sparsekv/operations.h"

namespace sparsekv {

// kDetect leaves the choice to OpenReader or OpenWriter.
enum class FileKind : uint8_t {
  kDetect,
  kCsv,
  kTsv,
  kWord2Vec,
  kGlove,
  kWord2VecBinary,
  kNpy,
  kNpz,
  kSafetensors,
  kPaddle,
  kPaddleDouble,
  kPaddleDense,
  kPaddleCommon,
  kPaddleKv,
};

struct FileOptions {
  FileKind kind = FileKind::kDetect;
  Path scratch;  // An existing directory for temporary files.

  // For reading: whether keys are integers, or text to hash. See key_kind for the default.
  std::optional<KeyKind> keys;
  // For reading: the column or array that has the keys, or kNoKeyColumn. Empty leaves it open.
  std::string key_column;
  // For reading: the array or the column of vectors that has the weights, if there are several.
  std::string source;
  // For reading: of rows with the same id, keep the first. For text keys that is always done.
  bool keep_first = false;
  // The path of a file with a name on each line. For reading, they are the keys of the rows, in
  // order. For writing, they are the texts whose hashes the keys are.
  std::string names;

  // For reading Paddle's sparse tables, whose files do not name their optimizers ("rules") or their
  // dim. The reader infers any that are left unset.
  std::optional<Optimizer> rule;
  std::optional<Optimizer> embed_rule;
  uint32_t dim = 0;

  // For Paddle's tables: the number of files.
  std::optional<uint32_t> paddle_shards;

  KeyKind key_kind() const { return keys.value_or(names.empty() ? KeyKind::kId : KeyKind::kText); }
};

inline constexpr std::string_view kNoKeyColumn = "none";

// What a file has for keys.
enum class FileKeys : uint8_t {
  kNone,  // The reader numbers the rows from 0.
  kIntegers,
  kTexts,  // The reader parses or hashes them, as FileOptions::keys says.
};

// What a file holds.
struct FileContents {
  std::vector<Column> columns;  // "weights" comes first.
  // If the file has optimizer state: a spec that has columns for that state.
  std::optional<VariableSpec> spec = std::nullopt;
  // Set if the file could be a dense variable of this shape. The rows then come in the array's
  // order.
  std::optional<Shape> shape = std::nullopt;
  bool dense = false;  // The file can only be a dense variable.
  FileKeys keys = FileKeys::kIntegers;
  // How the file is read, for the user to check: its format, and where the keys and weights are.
  std::string description = {};

  static FileContents OfWeights(uint32_t dim) {
    return {{{std::string(kWeights), ColumnType::kFloat32, dim}}};
  }
  uint32_t dim() const { return columns[0].width; }
};

// A batch of rows read from a file, with one column for each in FileContents.
struct FileRows : ScanBatch {
  std::vector<uint64_t> places;  // Each row's position in the file, for TableReader::Where.

  void Clear(size_t column_count);
  bool full() const;
  template <typename T>
  void Put(size_t column, T value) {
    columns[column].insert(columns[column].end(), BytesOf(value).begin(), BytesOf(value).end());
  }
};

class TableReader {
 public:
  virtual ~TableReader() = default;

  const FileContents& contents() const { return contents_; }
  // Fills `rows`, which must be empty, with the next batch. At the end of the file it stays empty.
  virtual Status Read(FileRows& rows) = 0;
  // Describes a row's place for an error message, such as "FILE, line 7". A place is any number
  // that grows through the file.
  virtual std::string Where(uint64_t place) const = 0;
  // How much of the file has been read, from 0 to 1. It is 0 if that is not known.
  virtual double share_read() const = 0;

 protected:
  FileContents contents_;
};

class TableWriter {
 public:
  virtual ~TableWriter() = default;

  // The names of the columns that Write takes, in order.
  virtual std::vector<std::string> columns() const { return {std::string(kWeights)}; }
  virtual Status Write(const ScanBatch& rows) = 0;
  // Whether the format has text for keys. If so, WriteNamed writes each row's name as its key.
  virtual bool has_names() const { return false; }
  virtual Status WriteNamed(const ScanBatch& rows, std::span<const std::string> /*names*/) {
    return Write(rows);
  }
  // Completes the file. It does not appear under its name until this succeeds.
  virtual Status Finish() = 0;
};

using ReaderOr = StatusOr<std::unique_ptr<TableReader>>;
using WriterOr = StatusOr<std::unique_ptr<TableWriter>>;

// Helpers for the readers.

Status CheckWidth(uint64_t dim);
// `bytes_read` as a share of the file's size, or 0 if the size is not known.
double ShareOfFile(const std::string& path, uint64_t bytes_read);
// Parses a field that must be a finite float32.
StatusOr<float> ParseValue(std::string_view field);
// The error for a format that only the Python package reads.
Status NeedsPython(std::string_view path, std::string_view format);
// Fails if the options choose a column or an array, since `format` has no such choice.
Status CheckNoChoice(const FileOptions& options, std::string_view path, std::string_view format);

// Each format's reader and writer. Other code opens them through formats/file_kinds.h.
ReaderOr ReadText(Input input, const FileOptions& options);
WriterOr WriteText(const std::string& path, uint32_t dim, const FileOptions& options);

bool IsWord2VecBinary(std::string_view start);
ReaderOr ReadWord2VecBinary(Input input, const FileOptions& options);

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
ReaderOr ReadNpy(Input input, const FileOptions& options);
WriterOr WriteNpy(const std::string& path, uint32_t dim, const FileOptions& options);
Status WriteDenseNpy(const std::string& path, const Shape& shape, std::span<const float> values);

ReaderOr ReadNpz(const Input& input, const FileOptions& options);

ReaderOr ReadSafetensors(Input input, const FileOptions& options);
WriterOr WriteSafetensors(const std::string& path, uint32_t dim, const FileOptions& options);

}  // namespace sparsekv
