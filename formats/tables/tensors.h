// Shared by the formats that keep keys and values in separate arrays: npy, npz, safetensors and
// Paddle's SelectedRows.
#pragma once

#include "formats/tables/key_choice.h"
#include "formats/text/output.h"

namespace sparsekv {

enum class Element : uint8_t { kF16, kBF16, kF32, kF64, kI32, kU32, kI64, kBytes, kUtf32 };

bool IsFloat(Element element);

// A little-endian matrix somewhere in a file.
struct Tensor {
  std::string name;  // For messages.
  std::shared_ptr<const InputFile> file;
  uint64_t offset = 0;
  Element element = Element::kF32;
  Shape shape;
  bool column_major = false;
  uint32_t text_bytes = 0;  // The size of an element that is kBytes or kUtf32. Zeros pad the text.

  // The size of the first axis, and the product of the other axes. The product is capped instead of
  // overflowing.
  uint64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  uint64_t width() const;
  // The offset just past the tensor's data, or an error if that is beyond the end of the file.
  StatusOr<uint64_t> End() const;
};

// `columns` has a tensor for each column in `contents`. If `contents` has none, `columns` is just
// the weights. Without `keys`, the rows are numbered from 0. `key_kind` is for keys that are texts.
ReaderOr ReadTensors(std::optional<Tensor> keys, std::vector<Tensor> columns, FileContents contents,
                     KeyKind key_kind = KeyKind::kId);

// Reads the table among a file's arrays. `open` gives the tensor of one that was chosen.
ReaderOr ReadChosenArrays(const std::string& path, std::string_view format,
                          std::span<const ArrayInfo> arrays, const FileOptions& options,
                          absl::FunctionRef<StatusOr<Tensor>(size_t index)> open);

// Reads the header of a .npy file from its first bytes, at most kMaxNpyHeaderBytes of them. It may
// set the shape although it then fails.
inline constexpr size_t kMaxNpyHeaderBytes = 64 * kKiB;
Status ParseNpyHeader(std::string_view start, Tensor& tensor);

// The base of the writers whose header needs the number of rows. It spools keys and weights to
// disk, for Finish to write out.
class TensorWriter : public TableWriter {
 public:
  TensorWriter(uint32_t dim, const Path& scratch) : dim_(dim), keys_(scratch), weights_(scratch) {}

  Status Write(const ScanBatch& rows) override {
    RETURN_IF_ERROR(keys_.Append(std::as_bytes(std::span(rows.keys))));
    return weights_.Append(rows.columns[0]);
  }

 protected:
  uint64_t rows() const { return keys_.size() / sizeof(Key); }

  const uint32_t dim_;
  Spool keys_;
  Spool weights_;
};

}  // namespace sparsekv
