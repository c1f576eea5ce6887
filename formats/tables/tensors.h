// Shared by the formats that keep keys and values in separate arrays: npy, safetensors and Paddle's
// SelectedRows.
#pragma once

#include "formats/tables/table_file.h"
#include "formats/text/output.h"

namespace sparsekv {

enum class Element : uint8_t { kF16, kBF16, kF32, kF64, kI32, kU32, kI64 };

// A little-endian matrix somewhere in a file.
struct Tensor {
  std::string name;  // For messages.
  std::shared_ptr<const InputFile> file;
  uint64_t offset = 0;
  Element element = Element::kF32;
  Shape shape;
  bool column_major = false;

  // The size of the first axis, and the product of the other axes. The product is capped instead of
  // overflowing.
  uint64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  uint64_t width() const;
  // The offset just past the tensor's data, or an error if that is beyond the end of the file.
  StatusOr<uint64_t> End() const;
};

// `columns` has a tensor for each column in `contents`. If `contents` is empty, `columns` is just
// the weights. Without `keys`, the rows are numbered from 0.
ReaderOr ReadTensors(std::optional<Tensor> keys, std::vector<Tensor> columns,
                     FileContents contents = {});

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
