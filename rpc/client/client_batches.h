// Sends a client's checked reads and writes. Each is split by server, and then into pieces.
#pragma once

#include "engine/request/requests.h"
#include "rpc/client/cluster.h"

namespace sparsekv {

// The size of one message. The server works on one piece while the next is on its way. Much larger
// pieces would not fit in the CPU's cache.
inline constexpr size_t kPieceBytes = 1200 * kKiB;

struct CheckedRead {
  const ReadOp* op;
  uint32_t dim;
  std::vector<ColumnPlace> places;
  KeyBatch batch;                      // Each key once, grouped by server.
  DType wire_dtype = DType::kFloat32;  // Half precision only if the read is of weights alone.
};

struct CheckedWrite {
  const WriteOp* op;
  uint32_t dim;
  MergedWrite merged;  // Grouped by server.
  // True for pushes and adds, which servers count. Such a write goes even to the servers that own
  // none of its keys, so that the counts agree.
  bool to_all_servers = false;
  DType wire_dtype = DType::kFloat32;  // Of the first column.
};

// One write, over all of its tries. A try that finds the view stale is followed by another.
struct WriteTries {
  Store::WriteId id;
  // The member of a group that writes, or null for an ordinary write.
  const v1::Membership* who = nullptr;
  // For each server, a position that its log had reached before the first try. Empty until then.
  std::vector<uint64_t> known_positions;
  size_t servers = 0;  // How many it goes to.
  bool may_have_run = false;
  bool step_applied = false;  // Every server says that it has applied the member's sync step.
};

Status SendReads(const Cluster& cluster, const View& view, std::span<const CheckedRead> reads);
Status SendPrefetch(const Cluster& cluster, const View& view, std::string_view name,
                    std::span<const Key> keys);
StatusOr<ScanBatch> SendScan(const Cluster& cluster, const View& view, std::string_view name,
                             std::span<const std::string> columns, ScanCursor& cursor);
// Makes one try. A server applies the write once, however many tries reach it.
Status SendWrites(const Cluster& cluster, const View& view, std::span<const CheckedWrite> writes,
                  WriteTries& tries);
// Each server's share of an assign, as the body of a log record.
std::vector<std::string> EncodeShares(const Cluster& cluster, const CheckedWrite& assign);

Outgoing PackKeys(std::span<const Entries> runs);

}  // namespace sparsekv
