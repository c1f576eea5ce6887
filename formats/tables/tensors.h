// Formats that keep keys and values in separate arrays.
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

  // Its first axis, and all the others together. Both saturate.
  uint64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  uint64_t width() const;
  // Where it ends, if that is within the file.
  StatusOr<uint64_t> End() const;
};

// One tensor for each of `contents`' columns, or for the weights alone if it has none. Without
// `keys`, the rows are numbered from 0.
ReaderOr ReadTensors(std::optional<Tensor> keys, std::vector<Tensor> columns,
                     FileContents contents = {});

// Collects the rows, for a format that starts with their count.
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
