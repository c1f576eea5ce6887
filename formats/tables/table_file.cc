#include "formats/tables/table_file.h"

#include <cmath>

namespace sparsekv {
namespace {

constexpr size_t kBatchBytes = 4 * kMiB;
constexpr size_t kBatchRows = 1 << 17;

}  // namespace

void FileRows::Clear(size_t column_count) {
  keys.clear();
  places.clear();
  columns.resize(column_count);
  for (std::vector<std::byte>& column : columns) column.clear();
}

bool FileRows::full() const {
  size_t bytes = 0;
  for (const std::vector<std::byte>& column : columns) bytes += column.size();
  return bytes >= kBatchBytes || keys.size() >= kBatchRows;
}

Status CheckWidth(uint64_t dim) {
  if (dim >= 1 && dim <= kMaxDim) return OkStatus();
  return InvalidArgument("a row may have 1 to {} values, not {}", kMaxDim, dim);
}

double ShareOfFile(const std::string& path, uint64_t bytes_read) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  return error || size == 0 ? 0 : static_cast<double>(bytes_read) / static_cast<double>(size);
}

StatusOr<float> ParseValue(std::string_view field) {
  const std::optional<float> value = ParseFloat(field);
  if (value && std::isfinite(*value)) return *value;
  if (field == "...")
    return InvalidArgument(
        "NumPy has printed \"...\" for most of the values; write them as a list");
  return InvalidArgument("{} is not a {}", Excerpt(field), value ? "finite float32" : "number");
}

Status NeedsPython(std::string_view path, std::string_view format) {
  return InvalidArgument(
      "{} is {}, which needs the Python package; see Store.load_file and Variable.dump", path,
      format);
}

Status CheckNoChoice(const FileOptions& options, std::string_view path, std::string_view format) {
  if (options.key_column.empty() && options.source.empty()) return OkStatus();
  return InvalidArgument("{} is {}, to which {} does not apply", path, format,
                         options.source.empty() ? "--key-column" : "--source");
}

}  // namespace sparsekv
