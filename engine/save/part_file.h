// Rows as safetensors files: a tensor of keys, and one for each field. See docs/formats/save.md.
#pragma once

#include "base/threads.h"
#include "engine/save/manifest.h"
#include "table/row.h"

namespace sparsekv {

// Writes numbered parts into one directory, and syncs them on a thread of its own, so that a slow
// disk does not hold up the snapshot behind it. Used by one thread.
class PartWriter {
 public:
  PartWriter(Files files, Path directory, std::string prefix);

  // One part for each form among the rows.
  Status Write(const Layout& layout, const Records& rows, Layer& layer);
  Status WriteErased(std::span<const Key> keys, Layer& layer);

  // Returns once every part and the directory are synced.
  Status Finish();
  // Instead of Finish, or after it.
  void RemoveAll();

 private:
  Path PathOf(size_t number) const;
  Status WritePart(RowKind row_kind, std::span<const Field> fields,
                   std::span<const Row* const> rows, Layer& layer);

  const Files files_;
  const Path directory_;
  const std::string prefix_;
  size_t count_ = 0;
  Buffer<std::byte> staging_;
  Status synced_;  // The syncer's until it is gone.
  std::optional<ThreadPool> syncer_;
};

// One part in memory. It keeps its buffer from part to part.
class PartReader {
 public:
  // Checks the part against its description.
  Status Read(const Files& files, const Path& path, const Part& part, const Layout& layout);

  // The file's bytes, until Select changes them.
  Bytes contents() const { return buffer_.span().first(file_bytes_); }

  // Adds `offset` to every key, then drops the rows that are not in `range`.
  void Select(Key offset, PartitionRange range);

  std::span<const Key> keys() const { return keys_; }
  // Sets the whole payload of keys()[row], in the layout that Read had.
  RowKind Fill(size_t row, std::byte* payload) const {
    if (padded_) std::memset(payload, 0, payload_bytes_);
    for (const auto& [data, offset, bytes] : tensors_)
      CopyRow(payload + offset, data + row * bytes, bytes);
    return row_kind_;
  }

 private:
  struct Tensor {
    std::byte* data;
    size_t offset;  // In a payload.
    size_t row_bytes;
  };

  Status Parse(MutableBytes contents, uint64_t rows, std::span<const Field> fields);

  RowKind row_kind_ = RowKind::kFull;
  size_t file_bytes_ = 0;
  size_t payload_bytes_ = 0;
  bool padded_ = false;  // The tensors leave some of a payload's bytes out.
  Buffer<std::byte> buffer_;
  std::span<Key> keys_;
  std::vector<Tensor> tensors_;
};

}  // namespace sparsekv
