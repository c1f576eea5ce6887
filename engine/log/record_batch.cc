#include "engine/log/record_batch.h"

#include "engine/log/log_format.h"

namespace sparsekv {

StatusOr<uint64_t> RecordBatch::ForEach(
    Check check, absl::FunctionRef<Status(Receipt, const LogRecord&)> visit) const {
  Receipt place = first;
  for (Bytes rest = bytes; !rest.empty(); ++place.position) {
    const auto damaged = [&] { return DataLoss("log record {} is damaged", place.position); };
    if (rest.size() < sizeof(RecordHeader)) return damaged();
    const auto header = LoadUnaligned<RecordHeader>(rest.data());
    rest = rest.subspan(sizeof header);
    if (header.checksum != header.Expected(place) || header.body_bytes > rest.size())
      return damaged();
    const Bytes body = rest.first(header.body_bytes);
    rest = rest.subspan(body.size());
    if (check == Check::kEverything && HashBytes(body) != header.body_checksum) return damaged();
    ASSIGN_OR_RETURN(LogRecord record, DecodeRecord(body, kLogFormat.version));
    record.bytes = sizeof header + body.size();
    RETURN_IF_ERROR(visit(place, record));
  }
  return place.position - 1;
}

}  // namespace sparsekv
