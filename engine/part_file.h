// Rows as safetensors files: a tensor of keys, and one for each column. See docs/formats/save.md.
#pragma once

#include "base/threads.h"
#include "engine/manifest.h"
#include "table/row.h"

namespace sparsekv {

// Writes numbered parts into one directory, and syncs them on a thread of its own, so that a slow
// disk does not hold up the snapshot behind it. Used by one thread.
class PartWriter {
 public:
  PartWriter(Files files, Path directory, std::string prefix);

  // A record's payload is `columns`, end to end. `rows` must not be empty.
  Status Write(std::span<const Column> columns, const Records& rows, Layer& layer);
  Status WriteErased(std::span<const Key> keys, Layer& layer);

  // Returns once every part and the directory are synced.
  Status Finish();
  // Instead of Finish, or after it.
  void RemoveAll();

 private:
  Path PathOf(size_t number) const;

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
  // Checks the part against its description. An erasure has no `columns`.
  Status Read(const Files& files, const Path& path, const Part& part,
              std::span<const Column> columns);

  // Adds `offset` to every key, then drops the rows that are not in `range`.
  void Select(Key offset, PartitionRange range);

  std::span<const Key> keys() const { return keys_; }
  Bytes column(size_t index) const {
    return columns_[index].bytes.first(keys_.size() * columns_[index].row_bytes);
  }

 private:
  struct Tensor {
    MutableBytes bytes;
    size_t row_bytes;
  };

  Status Parse(MutableBytes contents, uint64_t rows, std::span<const Column> columns);

  Buffer<std::byte> buffer_;
  std::span<Key> keys_;
  std::vector<Tensor> columns_;
};

}  // namespace sparsekv
