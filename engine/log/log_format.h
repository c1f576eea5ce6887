// The names and headers of the log's files, shared by its writer and its reader. See
// docs/formats/log.md.
#pragma once

#include <array>
#include <cstddef>

#include "base/hash.h"
#include "engine/log/retry_ledger.h"

namespace sparsekv {

inline constexpr FileFormat kLogFormat{"sparsekv-log", 2};
inline constexpr std::string_view kSyncedFile = "synced.json";
inline constexpr std::string_view kSyncedDraftFile = "synced.tmp";
inline constexpr uint64_t kMaxBodyBytes = 2 * kGiB;

inline std::string SegmentName(uint64_t first_position) {
  return fmt::format("{:020}.log", first_position);
}

struct SegmentHeader {
  std::array<char, 8> magic{'S', 'K', 'V', '-', 'L', 'O', 'G', '\n'};
  uint64_t version = kLogFormat.version;
  uint64_t first_position = 0;
  uint64_t run = 0;
  uint64_t checksum = 0;

  uint64_t Expected() const {
    return HashBytes(BytesOf(*this).first(offsetof(SegmentHeader, checksum)));
  }
};

struct RecordHeader {
  uint64_t body_bytes = 0;
  uint64_t body_checksum = 0;
  uint64_t checksum = 0;

  // Binds the record to its place, so that stale or misplaced bytes never pass for it.
  uint64_t Expected(Receipt place) const {
    return HashBytes(BytesOf(std::array{body_bytes, body_checksum, place.run, place.position}));
  }
};

}  // namespace sparsekv
