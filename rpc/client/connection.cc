#include "rpc/client/connection.h"

#include <grpcpp/create_channel.h>

#include "rpc/wire/addresses.h"
#include "rpc/wire/security.h"

namespace sparsekv {
namespace {

// However many threads are retrying, a server's name is looked up no more often than this.
constexpr std::chrono::milliseconds kReopenInterval{100};
constexpr int kConnectTimeoutMs = 5'000;

// gRPC takes a URI, in which a path's bytes must be escaped.
std::string TargetOf(const std::string& address) {
  const std::optional<std::string_view> path = UnixPathOf(address);
  if (!path) return "dns:///" + address;
  std::string target = "unix://";
  for (const unsigned char c : *path) target += c == '/' ? "/" : fmt::format("%{:02X}", c);
  return target;
}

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
  // Despite its name, this is how long gRPC gives an attempt to connect.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectTimeoutMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return grpc::CreateCustomChannel(TargetOf(address), credentials, arguments);
}

}  // namespace

Connection::Connection(std::string address, std::shared_ptr<grpc::ChannelCredentials> credentials,
                       std::string_view token)
    : address_(std::move(address)),
      authorization_(token.empty() ? "" : TokenHeaderValue(token)),
      credentials_(std::move(credentials)),
      channel_(OpenChannel(address_, credentials_)) {}

void Connection::SetIdentity(const v1::HelloReply& hello) {
  index_ = hello.server_index();
  count_ = hello.server_count();
}

std::string Connection::name() const {
  return count_ > 1 ? fmt::format("server {} at {}", index_, address_)
                    : fmt::format("server {}", address_);
}

std::shared_ptr<grpc::Channel> Connection::channel() const {
  const MutexLock lock(mutex_);
  return channel_;
}

void Connection::ReopenIfFailed() {
  const auto now = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  if (now < reopened_at_ + kReopenInterval ||
      channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_TRANSIENT_FAILURE)
    return;
  channel_ = OpenChannel(address_, credentials_);
  reopened_at_ = now;
}

}  // namespace sparsekv
