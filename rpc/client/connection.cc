#include "rpc/client/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "rpc/wire/addresses.h"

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

Connection::Connection(std::string address, ClientSecrets secrets)
    : secrets_(std::move(secrets)), address_(std::move(address)) {
  Reopen();
}

void Connection::Reopen() {
  credentials_ = *secrets_.credentials->Get();
  channel_ = OpenChannel(address_, credentials_);
}

void Connection::SetIdentity(uint32_t index, uint32_t count) {
  index_ = index;
  count_ = count;
}

std::string Connection::address() const {
  const MutexLock lock(mutex_);
  return address_;
}

std::string Connection::name() const {
  return count_ > 1 ? fmt::format("server {} at {}", index_, address())
                    : fmt::format("server {}", address());
}

void Connection::Authorize(grpc::ClientContext& context) const {
  const auto tokens = secrets_.tokens->Get();
  if (!tokens->empty())
    context.AddMetadata(kTokenHeader, std::string(kTokenPrefix) + tokens->front());
}

Status Connection::CallOnce(const std::string& path, const google::protobuf::MessageLite& request,
                            google::protobuf::MessageLite& reply,
                            std::chrono::milliseconds timeout) {
  ReopenIfFailed();
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + timeout);
  Authorize(context);
  grpc::ByteBuffer received;
  grpc::Status status;
  const auto call =
      grpc::GenericStub(channel()).PrepareUnaryCall(&context, path, Pack(request), &queue);
  call->StartCall();
  call->Finish(&received, &status, &context);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  if (status.ok()) return Unpack(received, reply).status();
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void Connection::MoveTo(const std::string& address, Status outage) {
  const MutexLock lock(mutex_);
  outage_ = std::move(outage);
  if (std::exchange(address_, address) == address) return;
  Reopen();
  shares_memory = false;
  no_streams_until = std::chrono::steady_clock::time_point();
  ++moves_;
}

Status Connection::outage() const {
  const MutexLock lock(mutex_);
  return outage_;
}

std::shared_ptr<grpc::Channel> Connection::channel() {
  const MutexLock lock(mutex_);
  if (*secrets_.credentials->Get() != credentials_) Reopen();
  return channel_;
}

void Connection::ReopenIfFailed() {
  const auto now = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  if (now < reopened_at_ + kReopenInterval ||
      channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_TRANSIENT_FAILURE)
    return;
  Reopen();
  reopened_at_ = now;
}

}  // namespace sparsekv
