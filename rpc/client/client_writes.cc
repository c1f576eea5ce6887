// Sends each server its share of a write: in one message, or as a stream if the share is large.
#include <algorithm>

#include "accessor/precision.h"
#include "engine/log/log_record.h"
#include "rpc/client/client_batches.h"

namespace sparsekv {
namespace {

// One server's share of a call's writes, divided into pieces of at most kPieceBytes. No key or
// row is split between two pieces.
class Share {
 public:
  explicit Share(size_t server) : server_(server) {}

  void Add(const CheckedWrite& write) {
    const KeyBatch& batch = write.merged.batch();
    const Entries entries = batch.group(server_);
    writes_.push_back(&write);
    AddToPieces(entries.size(), sizeof(Key), [&](Piece& piece, size_t first, size_t count) {
      piece.keys.push_back(entries.subspan(first, count));
    });
    for (size_t column = 0; column < write.merged.places().size(); ++column) {
      const DType dtype = column == 0 ? write.wire_dtype : DType::kFloat32;
      const size_t bytes = WireBytes(write.merged.places()[column].bytes, dtype);
      const std::byte* const* values = write.merged.values(column) + batch.start(server_);
      AddToPieces(entries.size(), bytes, [&](Piece& piece, size_t first, size_t count) {
        piece.values.push_back({{values + first, count}, bytes, dtype});
      });
    }
  }

  size_t server() const { return server_; }
  bool empty() const { return writes_.empty(); }
  size_t pieces() const { return pieces_.size(); }

  void Describe(v1::WriteRequest& request) const {
    for (const CheckedWrite* write : writes_) {
      v1::WriteRequest::Section& section = *request.add_sections();
      section.set_variable(std::string(write->op->variable));
      section.set_key_count(write->merged.batch().group(server_).size());
      for (const std::string_view name : write->merged.names())
        section.add_columns(std::string(name));
      section.set_weights_dtype(static_cast<v1::DType>(write->wire_dtype));
      section.set_dim(write->dim);
      section.set_kind(static_cast<v1::WriteRequest::Kind>(write->op->kind));
      if (const auto& lr = write->op->lr) section.set_lr(*lr);
    }
  }

  grpc::ByteBuffer PackPiece(size_t index,
                             const google::protobuf::MessageLite& other_fields) const {
    const Piece& piece = pieces_[index];
    size_t bytes = 0;
    for (const Rows& rows : piece.values) bytes += rows.pointers.size() * rows.bytes;
    const Outgoing values(bytes);
    std::byte* out = values.bytes().data();
    for (const Rows& rows : piece.values) {
      for (const std::byte* row : rows.pointers) {
        if (rows.dtype == DType::kFloat32) {
          std::copy_n(row, rows.bytes, out);
        } else {
          Narrow(rows.dtype, SpanOf<float>(Bytes(row, 2 * rows.bytes)), out);
        }
        out += rows.bytes;
      }
    }
    return Pack(other_fields, PackKeys(piece.keys), values);
  }

 private:
  struct Rows {
    std::span<const std::byte* const> pointers;
    size_t bytes;  // The size of one row on the wire.
    DType dtype;
  };
  struct Piece {
    std::vector<Entries> keys;
    std::vector<Rows> values;
  };

  void AddToPieces(size_t items, size_t item_bytes,
                   absl::FunctionRef<void(Piece&, size_t first, size_t count)> place) {
    for (size_t first = 0; first < items;) {
      if (room_ < item_bytes) {
        pieces_.emplace_back();
        room_ = kPieceBytes;
      }
      const size_t count = std::min(items - first, room_ / item_bytes);
      place(pieces_.back(), first, count);
      first += count;
      room_ -= count * item_bytes;
    }
  }

  size_t server_;
  size_t room_ = kPieceBytes;
  std::vector<const CheckedWrite*> writes_;
  std::vector<Piece> pieces_{1};
};

std::vector<Share> SplitByServer(size_t servers, std::span<const CheckedWrite> writes,
                                 bool is_sync_step) {
  std::vector<Share> shares;
  for (size_t server = 0; server < servers; ++server) {
    Share share(server);
    for (const CheckedWrite& write : writes) {
      // A write with no keys still goes to server 0, which checks that the variable exists.
      const bool has_keys = !write.merged.batch().group(server).empty();
      if (has_keys || write.to_all_servers || (server == 0 && write.op->keys.empty()))
        share.Add(write);
    }
    // In a sync step, every server waits for every trainer, so even an empty share is sent.
    if (!share.empty() || is_sync_step) shares.push_back(std::move(share));
  }
  return shares;
}

}  // namespace

Outgoing PackKeys(std::span<const Entries> runs) {
  size_t count = 0;
  for (const Entries run : runs) count += run.size();
  Outgoing keys(count * sizeof(Key));
  auto* next = reinterpret_cast<Key*>(keys.bytes().data());
  for (const Entries run : runs) {
    for (const Entry& entry : run) *next++ = entry.key;
  }
  return keys;
}

Status SendWrites(const Cluster& cluster, const View& view, std::span<const CheckedWrite> writes,
                  WriteTries& tries) {
  const std::vector<Share> shares =
      SplitByServer(cluster.count(), writes, tries.who != nullptr && tries.who->step() != 0);
  tries.servers = shares.size();
  tries.step_applied = true;
  const bool repeated = !tries.known_positions.empty();
  for (size_t server = 0; !repeated && server < cluster.count(); ++server)
    tries.known_positions.push_back(view.receipts[server]->known_position());

  std::vector<Call> calls;
  for (const Share& share : shares) {
    const auto message = [&](size_t index, bool retry) {
      v1::WriteRequest request;
      if (index != 0) return share.PackPiece(index, request);
      v1::Session& session = *request.mutable_session();
      cluster.FillSession(share.server(), &view, session);
      session.set_writer(tries.id.writer);
      session.set_sequence(tries.id.sequence);
      session.set_retry(retry || repeated);
      session.set_known_position(tries.known_positions[share.server()]);
      session.set_servers(shares.size());
      if (tries.who != nullptr) *session.mutable_membership() = *tries.who;
      share.Describe(request);
      return share.PackPiece(0, request);
    };
    const auto keep_receipt = [&](const grpc::ByteBuffer& bytes) -> Status {
      v1::WriteReply reply;
      RETURN_IF_ERROR(Unpack(bytes, reply).status());
      view.receipts[share.server()]->Keep(FromProto(reply.receipt()), reply.without_etcd());
      tries.step_applied &= reply.step_applied();
      return OkStatus();
    };
    calls.push_back({&cluster.server(share.server()), share.pieces() == 1 ? "Write" : "WriteStream",
                     message, keep_receipt, share.pieces()});
  }
  const Status status = cluster.Run(calls);
  tries.may_have_run |= std::ranges::any_of(calls, &Call::may_have_run);
  return status;
}

std::vector<std::string> EncodeShares(const Cluster& cluster, const CheckedWrite& assign) {
  const MergedWrite& merged = assign.merged;
  std::vector<std::string> bodies;
  for (size_t server = 0; server < cluster.count(); ++server) {
    std::vector<Key> keys;
    for (const Entry& entry : merged.batch().group(server)) keys.push_back(entry.key);
    WriteOp op{assign.op->kind, assign.op->variable, keys};
    std::vector<std::vector<std::byte>> columns(merged.names().size());
    for (size_t column = 0; column < columns.size(); ++column) {
      std::vector<std::byte>& values = columns[column];
      const std::byte* const* rows = merged.values(column) + merged.batch().start(server);
      for (const std::byte* row : std::span(rows, keys.size()))
        values.insert(values.end(), row, row + merged.places()[column].bytes);
      op.columns.push_back({merged.names()[column], values});
    }
    bodies.push_back(EncodedRecord({}, "", {&op, 1}).Join());
  }
  return bodies;
}

}  // namespace sparsekv
