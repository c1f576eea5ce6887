// Writes and reads parts. A part is a safetensors file with a tensor of keys, and a tensor for each
// field of the rows. See docs/formats/save.md.
#pragma once

#include "base/threads.h"
#include "engine/save/manifest.h"
#include "table/row.h"

namespace sparsekv {

// Writes numbered parts into one directory. Background threads sync them, so that a slow fsync
// does not hold up the snapshot that supplies the rows. Not thread-safe.
class PartWriter {
 public:
  PartWriter(Files files, Path directory, std::string prefix);

  // Writes one part for each row kind among `rows`, and adds the parts to `layer`.
  Status Write(const Layout& layout, const Records& rows, Layer& layer);
  Status WriteErased(std::span<const Key> keys, Layer& layer);

  // Returns once every part and the directory are synced.
  Status Finish();
  // Deletes every part written so far. It may be called with or without Finish.
  void RemoveAll();

 private:
  Path PathOf(size_t number) const;
  Status sync_failure() const;
  Status WritePart(RowKind row_kind, std::span<const Field> fields,
                   std::span<const Row* const> rows, Layer& layer);

  const Files files_;
  const Path directory_;
  const std::string prefix_;
  size_t count_ = 0;
  Buffer<std::byte> staging_;
  mutable Mutex mutex_;
  Status sync_failure_ ABSL_GUARDED_BY(mutex_);  // The first.
  std::optional<ThreadPool> syncer_;
};

// Holds one part in memory at a time, and reuses its buffer for the next.
class PartReader {
 public:
  // Reads the whole file, and checks it against `part`, its entry in the manifest.
  Status Read(const Files& files, const Path& path, const Part& part, const Layout& layout);

  // The file's bytes, until Select changes them.
  Bytes contents() const { return buffer_.span().first(file_bytes_); }

  // Adds `offset` to every key, then drops the rows that are not in `range`.
  void Select(Key offset, PartitionRange range);

  std::span<const Key> keys() const { return keys_; }
  // Writes the whole payload of keys()[row], in the layout given to Read. Returns the row kind.
  RowKind Fill(size_t row, std::byte* payload) const {
    if (padded_) std::memset(payload, 0, payload_bytes_);
    for (const auto& [data, offset, bytes] : tensors_)
      CopyRow(payload + offset, data + row * bytes, bytes);
    return row_kind_;
  }

 private:
  struct Tensor {
    std::byte* data;
    size_t offset;  // Of this field within a row's payload.
    size_t row_bytes;
  };

  Status Parse(MutableBytes contents, uint64_t rows, std::span<const Field> fields);

  RowKind row_kind_ = RowKind::kFull;
  size_t file_bytes_ = 0;
  size_t payload_bytes_ = 0;
  bool padded_ = false;  // Whether a payload has bytes that no tensor covers, which Fill zeroes.
  Buffer<std::byte> buffer_;
  std::span<Key> keys_;
  std::vector<Tensor> tensors_;
};

}  // namespace sparsekv
