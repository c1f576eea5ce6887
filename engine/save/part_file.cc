#include "engine/save/part_file.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/hash.h"
#include "base/prefetch.h"
#include "base/system_limits.h"
#include "engine/save/safetensors_header.h"

namespace sparsekv {
namespace {

constexpr FileFormat kPartFormat{"sparsekv-part", 1};
constexpr size_t kMaxPartBytes = 64 * kMiB;
constexpr size_t kMaxHeaderBytes = 64 * kKiB;
// The staging buffer should stay in the CPU's cache while it is filled, hashed and written.
constexpr size_t kStagingBytes = 256 * kKiB;
// How many rows ahead to prefetch while gathering a field, and how much of each.
constexpr size_t kRowsAhead = 24;
constexpr size_t kBytesAhead = 512;
constexpr size_t kErasedKeysPerPart = 1 << 18;

// Until it is synced, a part keeps its file open, or its bytes in memory. So limit how many wait.
size_t MaxUnsyncedParts(const Files& files) {
  return files.transfers() > 1 ? 1 : std::min<size_t>(256, OpenFileLimit() / 16);
}

// The only header that a part may have: the keys first, then the fields in order.
Json Tensors(uint64_t rows, std::span<const Field> fields) {
  std::vector<MatrixInfo> matrices;
  matrices.reserve(fields.size());
  for (const Field& field : fields)
    matrices.push_back({field.name, field.type, field.width, field.bytes});
  return DescribeTensors(rows, matrices);
}

std::string Header(uint64_t rows, std::span<const Field> fields) {
  Json json = Tensors(rows, fields);
  json["__metadata__"] = {{"format", kPartFormat.name},
                          {"version", std::to_string(kPartFormat.version)}};
  return EncodeSafetensorsHeader(json);
}

PartitionRange RangeOf(std::span<const Row* const> rows) {
  PartitionRange range{kPartitions, 0};
  for (const Row* row : rows) {
    const uint32_t partition = PartitionOfHash(HashKey(row->key));
    range = {std::min(range.begin, partition), std::max(range.end, partition + 1)};
  }
  return range;
}

}  // namespace

PartWriter::PartWriter(Files files, Path directory, std::string prefix)
    : files_(std::move(files)),
      directory_(std::move(directory)),
      prefix_(std::move(prefix)),
      staging_(kStagingBytes),
      syncer_(std::in_place, files_.transfers(), MaxUnsyncedParts(files_)) {}

Path PartWriter::PathOf(size_t number) const {
  return directory_ / fmt::format("{}-{:05}.safetensors", prefix_, number);
}

Status PartWriter::Write(const Layout& layout, const Records& rows, Layer& layer) {
  for (const RowKind row_kind : {RowKind::kFull, RowKind::kShort, RowKind::kWaiting}) {
    std::vector<const Row*> chosen;
    chosen.reserve(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      if (layout.short_bytes == 0 || rows[i].row_kind() == row_kind) chosen.push_back(&rows[i]);
    }
    if (!chosen.empty())
      RETURN_IF_ERROR(WritePart(row_kind, layout.FieldsOf(row_kind), chosen, layer));
    if (chosen.size() == rows.size()) break;
  }
  return OkStatus();
}

Status PartWriter::WritePart(RowKind row_kind, std::span<const Field> fields,
                             std::span<const Row* const> rows, Layer& layer) {
  RETURN_IF_ERROR(sync_failure());
  const Path path = PathOf(count_++);
  Part part{.file = {.name = path.filename()},
            .rows = rows.size(),
            .partitions = RangeOf(rows),
            .row_kind = row_kind};
  ASSIGN_OR_RETURN(const std::shared_ptr<OutputFile> file, files_.Create(path));
  Checksum checksum;
  const auto append = [&](Bytes bytes) {
    checksum.Add(bytes);
    part.file.bytes += bytes.size();
    return file->Append(bytes);
  };
  const auto append_field = [&](size_t offset, size_t bytes) -> Status {
    const auto field = [&](size_t row) {
      return reinterpret_cast<const std::byte*>(rows[row]) + offset;
    };
    for (size_t next = 0; next < rows.size();) {
      const size_t count = std::min(rows.size() - next, staging_.size() / bytes);
      for (size_t i = 0; i < count; ++i, ++next) {
        if (next + kRowsAhead < rows.size())
          PrefetchBytes(field(next + kRowsAhead), std::min(bytes, kBytesAhead));
        CopyRow(&staging_[i * bytes], field(next), bytes);
      }
      RETURN_IF_ERROR(append(staging_.span().first(count * bytes)));
    }
    return OkStatus();
  };

  RETURN_IF_ERROR(append(AsBytes(Header(rows.size(), fields))));
  RETURN_IF_ERROR(append_field(offsetof(Row, key), sizeof(Key)));
  for (const Field& field : fields)
    RETURN_IF_ERROR(append_field(sizeof(Row) + field.offset, field.bytes));
  part.file.checksum = checksum.value();
  layer.parts.push_back(std::move(part));

  const auto sync = [this, file] {
    const Status synced = sync_failure().ok() ? file->Sync() : OkStatus();
    const MutexLock lock(mutex_);
    sync_failure_.Update(synced);
  };
  return syncer_ && syncer_->TrySubmit(sync) ? OkStatus() : file->Sync();
}

Status PartWriter::WriteErased(std::span<const Key> keys, Layer& layer) {
  std::vector<Row> rows;
  for (size_t done = 0; done < keys.size(); done += rows.size()) {
    rows.resize(std::min(keys.size() - done, kErasedKeysPerPart));
    std::vector<const Row*> pointers(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i].key = keys[done + i];
      pointers[i] = &rows[i];
    }
    RETURN_IF_ERROR(WritePart(RowKind::kAbsent, {}, pointers, layer));
  }
  return OkStatus();
}

Status PartWriter::sync_failure() const {
  const MutexLock lock(mutex_);
  return sync_failure_;
}

Status PartWriter::Finish() {
  syncer_.reset();
  RETURN_IF_ERROR(sync_failure());
  return files_.SyncDirectory(directory_);
}

// An error ends it: the next save into the directory removes any parts that are left.
void PartWriter::RemoveAll() {
  syncer_.reset();
  for (size_t number = 0; number < count_; ++number) {
    // Server 0 may have deleted some already.
    if (!files_.Remove(PathOf(number)).ok() && files_.Exists(PathOf(number)).value_or(true)) return;
  }
}

Status PartReader::Read(const Files& files, const Path& path, const Part& part,
                        const Layout& layout) {
  ASSIGN_OR_RETURN(const auto file, OpenStored(files, path, part.file));
  if (part.file.bytes > kMaxPartBytes) {
    return DataLoss("{} is larger than a part may be ({} MiB)", path.native(),
                    kMaxPartBytes / kMiB);
  }
  if (buffer_.size() < part.file.bytes) buffer_ = Buffer<std::byte>(part.file.bytes);
  const MutableBytes contents = buffer_.span().first(part.file.bytes);
  RETURN_IF_ERROR(file->Read(0, contents));
  RETURN_IF_ERROR(CheckChecksum(path, part.file, HashBytes(contents)));
  row_kind_ = part.row_kind;
  file_bytes_ = contents.size();
  payload_bytes_ = layout.payload_bytes;
  return WithContext(
      CatchBadJson([&] { return Parse(contents, part.rows, layout.FieldsOf(row_kind_)); }),
      path.native());
}

Status PartReader::Parse(MutableBytes contents, uint64_t rows, std::span<const Field> fields) {
  Json header;
  ASSIGN_OR_RETURN(const size_t header_bytes,
                   DecodeSafetensorsHeader(AsText(contents), kMaxHeaderBytes, header));
  if (header_bytes % sizeof(Key) != 0) return DataLoss("its header has a bad length");
  const std::string version = header.at("__metadata__").at("version");
  RETURN_IF_ERROR(CheckVersion("it", kPartFormat, std::strtoull(version.c_str(), nullptr, 10)));
  header.erase("__metadata__");
  contents = contents.subspan(header_bytes);

  size_t row_bytes = sizeof(Key);
  for (const Field& field : fields) row_bytes += field.bytes;
  padded_ = row_bytes != sizeof(Key) + payload_bytes_;
  if (rows > contents.size() || rows * row_bytes != contents.size() ||
      header != Tensors(rows, fields)) {
    return DataLoss("its tensors are not those that the manifest describes");
  }
  keys_ = {reinterpret_cast<Key*>(contents.data()), rows};
  contents = contents.subspan(keys_.size_bytes());
  tensors_.clear();
  for (const Field& field : fields) {
    tensors_.push_back({contents.data(), field.offset, field.bytes});
    contents = contents.subspan(rows * field.bytes);
  }
  return OkStatus();
}

void PartReader::Select(Key offset, PartitionRange range) {
  size_t kept = 0;
  for (size_t i = 0; i < keys_.size(); ++i) {
    keys_[kept] = keys_[i] + offset;
    if (!range.Contains(PartitionOfHash(HashKey(keys_[kept])))) continue;
    if (kept != i) {
      for (const auto& [data, unused, bytes] : tensors_)
        std::memcpy(data + kept * bytes, data + i * bytes, bytes);
    }
    ++kept;
  }
  keys_ = keys_.first(kept);
}

}  // namespace sparsekv
