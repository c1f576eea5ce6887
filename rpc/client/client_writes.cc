// Sends each server its share of a write: in one message, or as a stream if the share is large.
#include <algorithm>

#include "accessor/precision.h"
#include "rpc/client/client_batches.h"

namespace sparsekv {
namespace {

// One server's share of a call's writes, divided into pieces of at most `piece_bytes`. No key or
// row is split between two pieces.
class Share {
 public:
  Share(size_t server, size_t piece_bytes)
      : server_(server), piece_bytes_(piece_bytes), room_(piece_bytes) {}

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
        room_ = piece_bytes_;
      }
      const size_t count = std::min(items - first, room_ / item_bytes);
      place(pieces_.back(), first, count);
      first += count;
      room_ -= count * item_bytes;
    }
  }

  size_t server_;
  size_t piece_bytes_;
  size_t room_;
  std::vector<const CheckedWrite*> writes_;
  std::vector<Piece> pieces_{1};
};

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

Status SendWrites(Cluster& cluster, std::span<const CheckedWrite> writes, const v1::Membership* who,
                  std::optional<Store::WriteId> id) {
  std::vector<Cluster::Change> changes;
  for (size_t server = 0; server < cluster.count(); ++server) {
    Share share(server, kPieceBytes);
    for (const CheckedWrite& write : writes) {
      // A write with no keys still goes to server 0, which checks that the variable exists.
      const bool has_keys = !write.merged.batch().group(server).empty();
      if (has_keys || write.to_all_servers || (server == 0 && write.op->keys.empty()))
        share.Add(write);
    }
    // In a sync step, every server waits for every trainer, so even an empty share is sent.
    if (share.empty() && (who == nullptr || who->step() == 0)) continue;
    const size_t pieces = share.pieces();
    const auto message = [who, share = std::move(share)](size_t index, const v1::Session& session) {
      v1::WriteRequest request;
      if (index == 0) {
        *request.mutable_session() = session;
        if (who != nullptr) *request.mutable_session()->mutable_membership() = *who;
        share.Describe(request);
      }
      return share.PackPiece(index, request);
    };
    changes.push_back({server, pieces == 1 ? "Write" : "WriteStream", message, pieces});
  }
  return cluster.RunChanges(changes, id);
}

Status SendCreate(Cluster& cluster, std::string_view name, const VariableSpec& spec,
                  const CheckedWrite* first_rows) {
  v1::CreateRequest request;
  request.set_variable(std::string(name));
  request.set_spec(ToJson(spec));
  if (first_rows != nullptr) {
    for (const ColumnIn& column : first_rows->op->columns)
      request.add_columns(std::string(column.name));
  }
  std::vector<Cluster::Change> changes;
  for (size_t server = 0; server < cluster.count(); ++server) {
    Share share(server, kMaxMessageBytes);
    if (first_rows != nullptr) share.Add(*first_rows);
    changes.push_back({server, "Create",
                       [&request, share = std::move(share)](size_t, const v1::Session& session) {
                         *request.mutable_session() = session;
                         return share.PackPiece(0, request);
                       }});
  }
  return cluster.RunChanges(changes);
}

}  // namespace sparsekv
