// The body of a log record. See docs/formats/log.md.
#pragma once

#include "engine/log/retry_ledger.h"
#include "sparsekv/operations.h"

namespace sparsekv {

// One call that changed the store. It owns none of its text or arrays.
struct LogRecord {
  Origin origin;
  std::string_view catalog_change;  // JSON, or empty.
  std::vector<WriteOp> ops;

  uint64_t version = 0;  // Of the log's format.
  uint64_t bytes = 0;    // Its size on disk, with its header. Set by ReadLog.
};

// A log record's body, as pieces to write one after another. The pieces point into the ops' keys
// and values, which must outlive this object.
class EncodedRecord {
 public:
  EncodedRecord(const Origin& origin, std::string_view catalog_change,
                std::span<const WriteOp> ops);
  EncodedRecord(const EncodedRecord&) = delete;
  EncodedRecord& operator=(const EncodedRecord&) = delete;

  std::span<const Bytes> pieces() const { return pieces_; }
  uint64_t bytes() const { return bytes_; }
  uint64_t checksum() const { return checksum_; }
  // A copy of the whole body.
  std::string Join() const;

 private:
  std::string head_;
  std::vector<Bytes> pieces_;
  uint64_t bytes_ = 0;
  uint64_t checksum_ = 0;
};

// `body` must be aligned for keys. The result points into it.
StatusOr<LogRecord> DecodeRecord(Bytes body, uint64_t version);

}  // namespace sparsekv
