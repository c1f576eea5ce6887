// A client's reads and writes: merged, split by server, and cut into pieces.
#pragma once

#include "engine/request/requests.h"
#include "rpc/client/cluster.h"

namespace sparsekv {

// The server works on one piece while the next is on its way. Much larger ones fall out of the
// cache.
inline constexpr size_t kPieceBytes = 1200 * kKiB;

struct CheckedRead {
  const ReadOp* op;
  uint32_t dim;
  std::vector<ColumnPlace> places;
  KeyBatch batch;                      // Merged, and grouped by server.
  DType wire_dtype = DType::kFloat32;  // Half precision only for weights alone.
};

struct CheckedWrite {
  const WriteOp* op;
  uint32_t dim;
  MergedWrite merged;    // Grouped by server.
  bool counted = false;  // Then it reaches every server, so that their counters agree.
  DType wire_dtype = DType::kFloat32;  // Of the first column.
};

Status SendReads(Cluster& cluster, std::span<const CheckedRead> reads);
// `who` may be null.
Status SendWrites(Cluster& cluster, std::span<const CheckedWrite> writes,
                  const v1::Membership* who);
Status SendCreate(Cluster& cluster, std::string_view name, const VariableSpec& spec,
                  const CheckedWrite* first_rows);

Outgoing PackKeys(std::span<const Entries> runs);

}  // namespace sparsekv
