#include "rpc/client/builders.h"

#include "base/hash.h"
#include "rpc/client/fanout.h"

namespace sparsekv {
namespace {

// A builder takes a record as soon as it has memory for the earlier ones.
constexpr std::chrono::seconds kSendTimeout{30};

Outgoing BodyOf(const EncodedRecord* record) {
  if (record == nullptr) return {};
  Outgoing body(record->bytes());
  std::byte* next = body.bytes().data();
  for (const Bytes piece : record->pieces()) next = std::ranges::copy(piece, next).out;
  return body;
}

// `body` and `reply` must outlive the call.
Call MoveCall(ServerId id, Connection& builder, v1::MoveRequest request, const Outgoing& body,
              v1::MoveReply& reply) {
  request.set_builder(id);
  return {&builder, "Move", [request, &body](size_t, bool) { return Pack(request, {}, body); },
          [&reply](const grpc::ByteBuffer& message) { return Unpack(message, reply).status(); }};
}

}  // namespace

StatusOr<Builders> Builders::Of(const ClusterMap& map, const Dialer& dial, Local local) {
  if (!map.resize) return Aborted("a primary has failed or given the resize up");
  Builders builders;
  builders.layout_ = map.resize->layout;
  builders.local_ = std::move(local);
  builders.sender_ = RandomId();
  for (const std::vector<ServerId>& ids : map.resize->builders) {
    std::vector<Builder>& share = builders.shares_.emplace_back();
    for (const ServerId id : ids) {
      if (!map.servers.contains(id)) return Aborted("a server has left the cluster");
      share.push_back({id, dial(map.servers.at(id).address)});
    }
  }
  return builders;
}

v1::MoveRequest Builders::NextRequest() {
  v1::MoveRequest request;
  request.set_layout(layout_);
  request.set_sender(sender_);
  request.set_number(++requests_);
  return request;
}

Status Builders::Send(size_t share, const EncodedRecord& record) {
  v1::MoveRequest request = NextRequest();
  Outgoing body;
  v1::MoveReply unused;
  std::vector<Call> calls;
  for (const auto& [id, connection] : shares_[share]) {
    if (id != local_.id) {
      calls.push_back(MoveCall(id, *connection, request, body, unused));
      continue;
    }
    request.set_builder(id);
    RETURN_IF_ERROR(local_.receive(request, record));
  }
  if (calls.empty()) return OkStatus();
  body = BodyOf(&record);
  return RunCalls(calls, kSendTimeout);
}

StatusOr<Builders::Replies> Builders::Settle(const EncodedRecord* record,
                                             std::chrono::milliseconds timeout, uint64_t last_run) {
  v1::MoveRequest request = NextRequest();
  request.set_settle(true);
  request.set_last_run(last_run);
  const Outgoing body = BodyOf(record);
  Replies replies(count());
  std::vector<Call> calls;
  for (size_t share = 0; share < count(); ++share) {
    replies[share].resize(shares_[share].size());
    for (size_t copy = 0; copy < shares_[share].size(); ++copy) {
      const auto& [id, connection] = shares_[share][copy];
      calls.push_back(MoveCall(id, *connection, request, body, replies[share][copy]));
    }
  }
  RETURN_IF_ERROR(RunCalls(calls, timeout));
  return replies;
}

}  // namespace sparsekv
