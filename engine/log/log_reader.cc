#include "engine/log/log_reader.h"

#include <nlohmann/json.hpp>

#include <charconv>

#include "engine/log/log_format.h"

namespace sparsekv {
namespace {

using Visitor = absl::FunctionRef<Status(Receipt, const LogRecord&)>;

StatusOr<std::vector<LogSegment>> ListSegments(const Files& files, const Path& directory) {
  ASSIGN_OR_RETURN(const auto names, files.List(directory));
  std::vector<LogSegment> segments;
  for (const std::string& name : names) {
    uint64_t first = 0;
    std::from_chars(name.data(), name.data() + name.size(), first);
    if (name == SegmentName(first)) segments.push_back({.first_position = first});
  }
  return segments;
}

template <typename T>
Status ReadInto(const InputFile& file, uint64_t offset, T& value) {
  return file.Read(offset, std::as_writable_bytes(std::span(&value, 1)));
}

// Visits the segment's valid log records from position `begin` to just before `end`, and returns
// how many there were.
StatusOr<uint64_t> ReadSegment(const Files& files, const Path& path, LogSegment& segment,
                               uint64_t begin, uint64_t end, Visitor visit) {
  ASSIGN_OR_RETURN(const auto file, files.Open(path));
  segment.bytes = file->size();
  SegmentHeader header;
  if (file->size() < sizeof header) return 0;
  RETURN_IF_ERROR(ReadInto(*file, 0, header));
  if (header.magic != SegmentHeader().magic) return 0;
  if (header.checksum != header.Expected() || header.first_position != segment.first_position)
    return 0;
  RETURN_IF_ERROR(CheckVersion(path, kLogFormat, header.version));

  Receipt place{header.run, header.first_position};
  Buffer<std::byte> buffer;
  RecordHeader record;
  for (uint64_t offset = sizeof header;
       place.position < end && file->size() - offset >= sizeof record; ++place.position) {
    RETURN_IF_ERROR(ReadInto(*file, offset, record));
    offset += sizeof record;
    if (record.checksum != record.Expected(place)) break;
    if (record.body_bytes > std::min(file->size() - offset, kMaxBodyBytes)) break;
    if (place.position < begin) {
      offset += record.body_bytes;
      continue;
    }
    if (buffer.size() < record.body_bytes) buffer = Buffer<std::byte>(record.body_bytes);
    const MutableBytes body = buffer.span().first(record.body_bytes);
    RETURN_IF_ERROR(file->Read(offset, body));
    offset += body.size();
    if (HashBytes(body) != record.body_checksum) break;
    StatusOr<LogRecord> decoded = DecodeRecord(body, header.version);
    if (decoded.ok()) decoded->bytes = sizeof record + body.size();
    const Status visited = decoded.ok() ? visit(place, *decoded) : decoded.status();
    if (!visited.ok())
      return WithContext(visited, fmt::format("{}, record {}", path.native(), place.position));
    segment.valid_bytes = offset;
  }
  return place.position - std::min(place.position, begin);
}

}  // namespace

StatusOr<LogContents> ReadLog(const Files& files, const Path& directory, uint64_t after,
                              Visitor visit, uint64_t through) {
  uint64_t synced = 0;
  RETURN_IF_ERROR(ReadSealed(files, directory / kSyncedFile, kLogFormat, [&](const Json& json) {
    synced = json.at("position");
    return OkStatus();
  }));
  ASSIGN_OR_RETURN(std::vector<LogSegment> segments, ListSegments(files, directory));

  LogContents contents{.last_position = after};
  std::string last_read;
  for (size_t i = 0; i < segments.size(); ++i) {
    uint64_t records = 0;
    const uint64_t begin = contents.last_position + 1;
    // Stop at the next segment's first position. Anything later in this one is left from a failed
    // append.
    const uint64_t end = std::min(
        i + 1 < segments.size() ? segments[i + 1].first_position : UINT64_MAX, through + 1);
    // A backup's recovery point may lie in the middle of a segment.
    if (segments[i].first_position <= begin && begin < end) {
      last_read = directory / SegmentName(segments[i].first_position);
      ASSIGN_OR_RETURN(records, ReadSegment(files, last_read, segments[i], begin, end, visit));
    }
    contents.last_position += records;
    (records > 0 ? contents.segments : contents.unused).push_back(segments[i]);
  }
  if (contents.last_position >= std::min(synced, through)) return contents;
  const std::string next = directory / SegmentName(contents.last_position + 1);
  const std::string cause = last_read.empty() ? next + " is missing"
                            : last_read == next
                                ? next + " is damaged"
                                : fmt::format("{} is damaged, or {} is missing", last_read, next);
  return DataLoss("{}: the log ends at record {}, and was synced up to record {}", cause,
                  contents.last_position, synced);
}

}  // namespace sparsekv
