// One variable's rows in another system's format. docs/files.md describes each.
#pragma once

#include <fmt/format.h>

#include <map>

#include "formats/text/fields.h"
#include "formats/text/input.h"
#include "sparsekv/operations.h"

namespace sparsekv {

enum class FileKind : uint8_t {
  kDetect,
  kCsv,
  kTsv,
  kWord2Vec,
  kGlove,
  kWord2VecBinary,
  kNpy,
  kSafetensors,
  kPaddle,
  kPaddleDouble,
  kPaddleDense,
  kPaddleCommon,
  kPaddleKv,
};

struct FileOptions {
  FileKind kind = FileKind::kDetect;
  Path scratch;  // An existing directory.

  // For reading. Paddle's files do not say which rules wrote them.
  KeyKind keys = KeyKind::kId;
  std::optional<Optimizer> rule;
  std::optional<Optimizer> embed_rule;
  uint32_t dim = 0;

  // For writing Paddle's.
  uint32_t paddle_shards = 1000;
};

// What a file holds.
struct FileContents {
  std::vector<Column> columns;  // "weights" comes first.
  // If the file has state, a spec that has room for it.
  std::optional<VariableSpec> spec = std::nullopt;
  // If it may be a dense variable's, of that shape. Its rows then come in order.
  std::optional<Shape> shape = std::nullopt;
  bool dense = false;  // It can be nothing else.

  static FileContents OfWeights(uint32_t dim) {
    return {{{std::string(kWeights), ColumnType::kFloat32, dim}}};
  }
  uint32_t dim() const { return columns[0].width; }
};

struct FileRows : ScanBatch {
  std::vector<uint64_t> places;  // See TableReader::Where.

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
  // Adds rows to an empty batch until it is full. It adds none at the end.
  virtual Status Read(FileRows& rows) = 0;
  // Such as "FILE, line 7". Places rise through the file.
  virtual std::string Where(uint64_t place) const = 0;
  // From 0 to 1, and 0 if that is not known.
  virtual double share_read() const = 0;

 protected:
  FileContents contents_;
};

class TableWriter {
 public:
  virtual ~TableWriter() = default;

  // Those that Write takes, in order.
  virtual std::vector<std::string> columns() const { return {std::string(kWeights)}; }
  virtual Status Write(const ScanBatch& rows) = 0;
  // Without it, nothing appears.
  virtual Status Finish() = 0;
};

using ReaderOr = StatusOr<std::unique_ptr<TableReader>>;
using WriterOr = StatusOr<std::unique_ptr<TableWriter>>;

// The rest is for the formats' own files.

Status CheckWidth(uint64_t dim);
double ShareOfFile(const std::string& path, uint64_t bytes_read);
// The finite float32 in a field.
StatusOr<float> ParseValue(std::string_view field);

ReaderOr ReadText(Input input, const FileOptions& options);
WriterOr WriteText(const std::string& path, uint32_t dim, const FileOptions& options);

bool IsWord2VecBinary(std::string_view start);
ReaderOr ReadWord2VecBinary(Input input, const FileOptions& options);

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
ReaderOr ReadNpy(Input input, const FileOptions& options);
WriterOr WriteNpy(const std::string& path, uint32_t dim, const FileOptions& options);
Status WriteDenseNpy(const std::string& path, const Shape& shape, std::span<const float> values);

ReaderOr ReadSafetensors(Input input, const FileOptions& options);
WriterOr WriteSafetensors(const std::string& path, uint32_t dim, const FileOptions& options);

}  // namespace sparsekv
