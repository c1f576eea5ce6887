#include "rpc/client/connection.h"

#include <grpcpp/create_channel.h>

#include <algorithm>

#include "rpc/wire/security.h"

namespace sparsekv {
namespace {

// How many of the server's runs we keep a receipt for. One is not enough, since a reply from before
// a restart can arrive after a reply from the new run.
constexpr size_t kKeptRuns = 3;

std::shared_ptr<grpc::Channel> OpenChannel(
    const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  DisableDeadlockDetection();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kMaxFrameBytes);
  // gRPC would send even loopback traffic to http_proxy, and look up TXT records for settings.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return grpc::CreateCustomChannel("dns:///" + address, credentials, arguments);
}

}  // namespace

Connection::Connection(std::string address,
                       const std::shared_ptr<grpc::ChannelCredentials>& credentials,
                       std::string_view token)
    : address_(std::move(address)),
      authorization_(token.empty() ? "" : TokenHeaderValue(token)),
      channel_(OpenChannel(address_, credentials)) {}

void Connection::SetIdentity(const v1::HelloReply& hello) {
  index_ = hello.server_index();
  count_ = hello.server_count();
  const MutexLock lock(mutex_);
  known_position_ = hello.position();
}

std::string Connection::name() const {
  return count_ > 1 ? fmt::format("server {} at {}", index_, address_)
                    : fmt::format("server {}", address_);
}

void Connection::FillSession(v1::Session& session, bool with_receipts) const {
  session.set_server_index(index_);
  session.set_server_count(count_);
  session.clear_receipts();
  if (!with_receipts) return;
  const MutexLock lock(mutex_);
  for (const Receipt& receipt : receipts_) ToProto(receipt, *session.add_receipts());
}

void Connection::KeepReceipt(Receipt receipt) {
  const MutexLock lock(mutex_);
  known_position_ = std::max(known_position_, receipt.position);
  if (const auto kept = std::ranges::find(receipts_, receipt.run, &Receipt::run);
      kept != receipts_.end()) {
    kept->position = std::max(kept->position, receipt.position);
    return;
  }
  receipts_.push_back(receipt);
  if (receipts_.size() > kKeptRuns) receipts_.pop_front();
}

void Connection::ResetReceipts(Receipt receipt) {
  const MutexLock lock(mutex_);
  receipts_ = {receipt};
  known_position_ = receipt.position;
}

uint64_t Connection::known_position() const {
  const MutexLock lock(mutex_);
  return known_position_;
}

}  // namespace sparsekv
