// Sends a read as several Read calls to each server, and copies the replies to the caller's arrays.
// Also sends prefetches and scans.
#include <algorithm>

#include "accessor/precision.h"
#include "rpc/client/client_batches.h"
#include "rpc/client/followed_save.h"

namespace sparsekv {
namespace {

// The keys of one read that go in one piece.
struct Stretch {
  const CheckedRead* read;
  Entries entries;
};

using Piece = std::vector<Stretch>;

size_t ReplyBytesPerKey(const CheckedRead& read) {
  size_t bytes = read.op->found.empty() ? 0 : 1;
  for (const ColumnPlace& place : read.places) bytes += WireBytes(place.bytes, read.wire_dtype);
  return bytes;
}

std::vector<Piece> SplitIntoPieces(std::span<const CheckedRead> reads, size_t server) {
  std::vector<Piece> pieces;
  size_t room = 0;
  for (const CheckedRead& read : reads) {
    const size_t bytes_per_key = sizeof(Key) + ReplyBytesPerKey(read);
    Entries rest = read.batch.group(server);
    // A read with no keys still goes to server 0, which checks that the variable exists.
    for (bool due = !rest.empty() || (server == 0 && read.op->keys.empty()); due;
         due = !rest.empty()) {
      if (room < bytes_per_key) {
        pieces.emplace_back();
        room = kPieceBytes;
      }
      const size_t count = std::min(rest.size(), room / bytes_per_key);
      pieces.back().push_back({&read, rest.first(count)});
      rest = rest.subspan(count);
      room -= count * bytes_per_key;
    }
  }
  return pieces;
}

grpc::ByteBuffer BuildRequest(const v1::Session& session, const Piece& piece, uint64_t save) {
  v1::ReadRequest request;
  request.set_save(save);
  *request.mutable_session() = session;
  std::vector<Entries> keys;
  for (const auto& [read, entries] : piece) {
    v1::ReadRequest::Section& section = *request.add_sections();
    section.set_variable(std::string(read->op->variable));
    section.set_key_count(entries.size());
    for (const ColumnOut& column : read->op->columns) section.add_columns(std::string(column.name));
    section.set_dim(read->dim);
    section.set_weights_dtype(static_cast<v1::DType>(read->wire_dtype));
    section.set_zeros_if_missing(read->op->missing == Missing::kZeros);
    section.set_report_found(!read->op->found.empty());
    section.set_will_push(read->op->notes != nullptr && read->op->notes->will_push);
    keys.push_back(entries);
  }
  return Pack(request, PackKeys(keys));
}

// The entries' positions rise, and there is a row of `bytes` for each in `from`.
void CopyRows(Chain& from, Entries entries, size_t bytes, std::byte* out) {
  if (entries.empty()) return;
  if (entries.back().position - entries.front().position + 1 == entries.size())
    return from.Read(out + entries.front().position * bytes, entries.size() * bytes);
  for (const Entry& entry : entries) from.Read(out + entry.position * bytes, bytes);
}

// What followers have said in the replies to one read.
struct SavesRead {
  void Note(const v1::ReadReply& reply) {
    mixed |= save.value_or(reply.save()) != reply.save();
    save = reply.save();
    any_has_newer |= reply.latest_save() != reply.save();
  }

  std::optional<uint64_t> save;
  bool mixed = false;
  bool any_has_newer = false;
};

Status Scatter(const Piece& piece, const grpc::ByteBuffer& message, SavesRead& saves) {
  v1::ReadReply reply;
  ASSIGN_OR_RETURN(Payload payload, Unpack(message, reply));
  saves.Note(reply);
  size_t expected = 0;
  for (const auto& [read, entries] : piece) expected += entries.size() * ReplyBytesPerKey(*read);
  if (payload.values.size() != expected) {
    return InvalidArgument("the reply has {} bytes, not {}; a variable's columns may have changed",
                           payload.values.size(), expected);
  }
  for (const auto& [read, entries] : piece) {
    for (size_t column = 0; column < read->places.size(); ++column) {
      std::byte* out = read->op->columns[column].bytes.data();
      const size_t bytes = read->places[column].bytes;
      if (read->wire_dtype == DType::kFloat32) {
        CopyRows(payload.values, entries, bytes, out);
        continue;
      }
      const Buffer<std::byte> half(bytes / 2);
      for (const Entry& entry : entries) {
        payload.values.Read(half.data(), half.size());
        Widen(read->wire_dtype, half.data(),
              {reinterpret_cast<float*>(out + entry.position * bytes), read->dim});
      }
    }
  }
  for (const auto& [read, entries] : piece) {
    if (read->op->found.empty()) continue;
    for (const Entry& entry : entries) payload.values.Read(&read->op->found[entry.position], 1);
  }
  return OkStatus();
}

void CopyToRepeats(const CheckedRead& read) {
  for (const Repeat& repeat : read.batch.repeats()) {
    const size_t first = read.batch.entries()[repeat.entry].position;
    for (size_t column = 0; column < read.places.size(); ++column) {
      std::byte* out = read.op->columns[column].bytes.data();
      const size_t bytes = read.places[column].bytes;
      std::memcpy(out + repeat.position * bytes, out + first * bytes, bytes);
    }
    if (!read.op->found.empty()) read.op->found[repeat.position] = read.op->found[first];
  }
}

StatusOr<ScanBatch> DecodeScan(const v1::ScanReply& reply, size_t columns, uint64_t position) {
  const size_t count = reply.keys().size() / sizeof(Key);
  const auto whole_rows = [&](const std::string& column) {
    return count == 0 ? column.empty() : !column.empty() && column.size() % count == 0;
  };
  if (reply.keys().size() % sizeof(Key) != 0 ||
      static_cast<size_t>(reply.columns_size()) != columns ||
      !std::ranges::all_of(reply.columns(), whole_rows) ||
      (!reply.done() && reply.cursor() <= position)) {
    return DataLoss("the reply to a scan is malformed");
  }
  ScanBatch batch{.keys = std::vector<Key>(count)};
  std::ranges::copy(AsBytes(reply.keys()), std::as_writable_bytes(std::span(batch.keys)).begin());
  for (const std::string& column : reply.columns())
    batch.columns.emplace_back(AsBytes(column).begin(), AsBytes(column).end());
  return batch;
}

}  // namespace

Status SendReads(const Cluster& cluster, const View& view, std::span<const CheckedRead> reads) {
  std::vector<std::vector<Piece>> pieces(cluster.count());
  std::vector<v1::Session> sessions(cluster.count());
  std::vector<Call> calls;
  const uint64_t wanted = cluster.agreed_save;
  SavesRead saves;
  for (size_t index = 0; index < cluster.count(); ++index) {
    v1::Session& session = sessions[index];
    cluster.FillSession(index, &view, session);
    pieces[index] = SplitIntoPieces(reads, index);
    for (const Piece& piece : pieces[index]) {
      calls.push_back(
          {&cluster.server(index), "Read",
           [&](size_t, bool) { return BuildRequest(session, piece, wanted); },
           [&](const grpc::ByteBuffer& reply) { return Scatter(piece, reply, saves); }});
    }
  }
  RETURN_IF_ERROR(cluster.Run(calls));
  const bool has_moved_on = saves.any_has_newer || saves.save.value_or(wanted) != wanted;
  if (saves.mixed || (has_moved_on && cluster.count() > 1)) {
    ASSIGN_OR_RETURN(const uint64_t agreed, AgreeOnSave(cluster, view));
    if (saves.mixed || saves.save != agreed) return SavesDiffer();
  }
  for (const CheckedRead& read : reads) CopyToRepeats(read);
  return OkStatus();
}

Status SendPrefetch(const Cluster& cluster, const View& view, std::string_view name,
                    std::span<const Key> keys) {
  keys = keys.first(std::min(keys.size(), kMaxPrefetchKeys * cluster.count()));
  ASSIGN_OR_RETURN(KeyBatch batch, KeyBatch::Group(keys, cluster.routes()));
  batch.MergeRepeats();
  std::vector<Call> calls;
  for (size_t index = 0; index < cluster.count(); ++index) {
    if (index != 0 && batch.group(index).empty()) continue;
    const auto message = [&, index, entries = batch.group(index)](size_t, bool) {
      v1::PrefetchRequest request;
      cluster.FillSession(index, &view, *request.mutable_session());
      request.set_variable(std::string(name));
      return Pack(request, PackKeys({&entries, 1}));
    };
    calls.push_back({&cluster.server(index), "Prefetch", message,
                     [](const grpc::ByteBuffer&) { return OkStatus(); }});
  }
  return cluster.Run(calls);
}

StatusOr<ScanBatch> SendScan(const Cluster& cluster, const View& view, std::string_view name,
                             std::span<const std::string> columns, ScanCursor& cursor) {
  if (cursor.done) return ScanBatch{.columns = std::vector<std::vector<std::byte>>(columns.size())};
  v1::ScanRequest request;
  request.set_variable(std::string(name));
  for (const std::string& column : columns) request.add_columns(column);
  request.set_cursor(cursor.position);
  request.set_waiting_keys(cursor.waiting_keys);
  v1::ScanReply reply;
  const size_t server = cluster.routes().OwnerOf(cursor.position);
  Call call = cluster.PlainCall(server, &view, "Scan", request, reply);
  RETURN_IF_ERROR(cluster.Run({&call, 1}));
  ASSIGN_OR_RETURN(ScanBatch batch, DecodeScan(reply, columns.size(), cursor.position));
  // A server's final cursor is where the next server's keys begin, so the scan moves on by itself.
  cursor.position = reply.cursor();
  cursor.done = reply.done() && server + 1 == cluster.count();
  return batch;
}

}  // namespace sparsekv
