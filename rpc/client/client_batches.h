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

Status SendReads(Cluster& cluster, std::span<const CheckedRead> reads);
// `who` is the member of a group that writes, or null for an ordinary write. For `id`, see
// Cluster::RunChanges.
Status SendWrites(Cluster& cluster, std::span<const CheckedWrite> writes, const v1::Membership* who,
                  std::optional<Store::WriteId> id);
Status SendCreate(Cluster& cluster, std::string_view name, const VariableSpec& spec,
                  const CheckedWrite* first_rows);

Outgoing PackKeys(std::span<const Entries> runs);

}  // namespace sparsekv
