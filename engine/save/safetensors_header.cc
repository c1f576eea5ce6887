#include "engine/save/safetensors_header.h"

#include <nlohmann/json.hpp>

#include "base/bytes.h"

namespace sparsekv {

Json DescribeTensors(uint64_t rows, std::span<const MatrixInfo> matrices) {
  uint64_t end = rows * sizeof(Key);
  Json tensors{{"keys", {{"dtype", "I64"}, {"shape", {rows}}, {"data_offsets", {0, end}}}}};
  for (const MatrixInfo& matrix : matrices) {
    const uint64_t begin = std::exchange(end, end + rows * matrix.row_bytes);
    tensors[std::string(matrix.name)] = {
        {"dtype", matrix.dtype}, {"shape", {rows, matrix.width}}, {"data_offsets", {begin, end}}};
  }
  return tensors;
}

std::string EncodeSafetensorsHeader(const Json& tensors) {
  std::string text = tensors.dump();
  text.append(-text.size() % sizeof(Key), ' ');
  return std::string(AsText(BytesOf(uint64_t{text.size()}))) + text;
}

StatusOr<size_t> DecodeSafetensorsHeader(std::string_view file, size_t max_json_bytes,
                                         Json& tensors) {
  const uint64_t length =
      file.size() < sizeof(uint64_t) ? UINT64_MAX : LoadUnaligned<uint64_t>(file.data());
  if (length > max_json_bytes || sizeof length + length > file.size())
    return DataLoss("it has no safetensors header of at most {} KiB", max_json_bytes / kKiB);
  ASSIGN_OR_RETURN(tensors, ParseJson(file.substr(sizeof length, length)));
  if (!tensors.is_object()) return DataLoss("it has no safetensors header");
  return sizeof length + length;
}

}  // namespace sparsekv
