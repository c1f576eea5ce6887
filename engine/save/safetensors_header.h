// The header of a safetensors file: an 8-byte length, then JSON that describes each tensor. Used
// for a save's parts, and for the files that users import and export.
#pragma once

#include "base/json.h"
#include "sparsekv/spec.h"

namespace sparsekv {

// A matrix that has a row for each key.
struct MatrixInfo {
  std::string_view name;
  std::string_view dtype;  // As safetensors names it, such as "F32".
  uint64_t width;
  uint64_t row_bytes;
};

// The JSON for a file that has the tensor "keys", and then these matrices in order.
Json DescribeTensors(uint64_t rows, std::span<const MatrixInfo> matrices);

// Returns the whole header. The JSON is padded with spaces, so that the keys after it are aligned.
std::string EncodeSafetensorsHeader(const Json& tensors);

// Parses the header at the start of `file` into `tensors`. Returns where the data begins.
StatusOr<size_t> DecodeSafetensorsHeader(std::string_view file, size_t max_json_bytes,
                                         Json& tensors);

}  // namespace sparsekv
