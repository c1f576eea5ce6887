#include "rpc/server/exchange.h"

#include <poll.h>

#include <algorithm>

#include "base/system_limits.h"
#include "rpc/server/await_service.h"
#include "rpc/wire/eager_wait.h"
#include "rpc/wire/frames.h"
#include "rpc/wire/local_channel.h"
#include "rpc/wire/misdirected.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::system_clock;

// Each holds one of the server's threads, even while it is idle.
constexpr size_t kMaxStreams = 128;
// How often a thread that waits on a local channel checks whether its stream has ended.
constexpr std::chrono::milliseconds kCheckInterval{100};
constexpr uint64_t kLongestTimeoutMs = uint64_t{1} << 40;

// One of a limited number of things, if any was left. The destructor gives it back.
class Claim {
 public:
  explicit Claim(std::atomic<int>& spare) : spare_(spare), granted_(spare_-- > 0) {
    if (!granted_) ++spare_;
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { spare_ += granted_ ? 1 : 0; }

  bool granted() const { return granted_; }

 private:
  std::atomic<int>& spare_;
  const bool granted_;
};

// The server's end of one stream. Handlers copy a request's bytes before they check them, so the
// client cannot change what they have checked.
class OpenStream {
 public:
  OpenStream(grpc::ServerContext& context, Exchanges::Stream& stream)
      : context_(context), stream_(stream) {}

  Status Serve(std::atomic<int>& spare_channels, Exchanges::Dispatch dispatch) {
    if (!Receive()) return failure_;
    std::unique_ptr<LocalChannel> channel;
    std::optional<Claim> claim;
    if (const v1::Frame& opening = request_.frame;
        opening.receiver() != 0 && claim.emplace(spare_channels).granted())
      channel = LocalChannel::SendTo(opening.receiver(), opening.secret());
    if (!Send(Pack(v1::Frame())) || !Receive()) return failure_;
    // If the client has died, another user may have bound its receiver's name. So the channel
    // counts only once the client has vouched for it, on the stream that carried its token.
    if (channel && request_.frame.took_channel()) {
      channel_ = std::move(channel);
      if (!Receive()) return failure_;
    } else {
      channel.reset();
      claim.reset();
    }
    while (Answer(Run(dispatch)) && Receive()) {
    }
    return failure_;
  }

 private:
  MutableBytes shared() const { return channel_ ? channel_->memory() : MutableBytes(); }

  bool Send(const grpc::ByteBuffer& frame) {
    return channel_ ? channel_->Send(frame) : stream_.Write(frame);
  }

  // A frame whose sender has hung up is dropped, since that client has given up on the call.
  bool ReceiveLocally(grpc::ByteBuffer& frame, Clock::time_point deadline) {
    pollfd watched{channel_->socket(), POLLIN | POLLRDHUP, 0};
    const auto ready = [&](bool may_sleep) {
      return poll(&watched, 1, may_sleep ? static_cast<int>(kCheckInterval.count()) : 0) > 0;
    };
    do {
      if (const Clock::time_point now = Clock::now(); now >= checked_at_ + kCheckInterval) {
        checked_at_ = now;
        if (context_.IsCancelled() || now > deadline) return false;
      }
    } while (!wait_.For(ready));
    return watched.revents == POLLIN && channel_->Receive(frame);
  }

  // Returns false, now and from then on, if no frame can come. Only a local channel has `deadline`.
  bool Receive(Clock::time_point deadline = Clock::time_point::max()) {
    grpc::ByteBuffer frame;
    ended_ = ended_ || !(channel_ ? ReceiveLocally(frame, deadline) : stream_.Read(&frame));
    if (!ended_) failure_ = UnpackFrame(frame, shared(), request_);
    ended_ |= !failure_.ok();
    return !ended_;
  }

  bool Answer(Handlers::Reply reply) {
    const std::shared_ptr<void> until_sent = std::move(reply_claim_);
    if (ended_ || IsMisdirected(reply.status())) return false;
    if (reply.ok() && reply->Length() > kSharedBytes)
      reply = InvalidArgument("a reply in a frame may have {} MiB at most", kSharedBytes / kMiB);
    v1::Frame frame;
    if (reply.ok()) return Send(PackFrame(frame, *reply, shared()));
    frame.set_code(static_cast<uint32_t>(reply.status().code()));
    frame.set_error(std::string(MessageOf(reply.status()).substr(0, kMaxErrorBytes)));
    return Send(Pack(frame));
  }

  Handlers::Reply Run(Exchanges::Dispatch dispatch) {
    const std::chrono::milliseconds timeout(
        std::min(request_.frame.timeout_ms(), kLongestTimeoutMs));
    const Incoming message{.bytes = request_.message,
                           .deadline = Clock::now() + timeout,
                           .reply_memory = shared(),
                           .reply_claim = &reply_claim_};
    const auto next = [&](grpc::ByteBuffer& piece) {
      v1::Frame ask;
      ask.set_more(true);
      if (!request_.frame.more() || !Send(Pack(ask)) || !Receive(message.deadline)) return false;
      piece = request_.message;
      return true;
    };
    const std::string method = request_.frame.method();
    if (method == "Read") return dispatch(method, [&](Handlers& on) { return on.Read(message); });
    if (method == "Prefetch")
      return dispatch(method, [&](Handlers& on) { return on.Prefetch(message); });
    if (method == "Write" || method == "WriteStream")
      return dispatch(method, [&](Handlers& on) { return on.WriteStream(message, next); });
    return InvalidArgument("a frame must name Read, Write, WriteStream or Prefetch");
  }

  grpc::ServerContext& context_;
  Exchanges::Stream& stream_;
  std::unique_ptr<LocalChannel> channel_;
  EagerWait wait_;
  Clock::time_point checked_at_;
  bool ended_ = false;
  Unframed request_;
  std::shared_ptr<void> reply_claim_;
  Status failure_;
};

}  // namespace

Exchanges::Exchanges(size_t max_idle_bytes)
    : max_streams_(static_cast<int>(std::min(kMaxStreams, max_idle_bytes / kSharedBytes))),
      spare_streams_(max_streams_),
      // Each takes a descriptor, and most of those are for connections and for RocksDB.
      spare_channels_(static_cast<int>(std::min<size_t>(kMaxStreams, OpenFileLimit() / 32))) {}

Status Exchanges::Serve(grpc::ServerContext& context, Stream& stream, Dispatch dispatch) {
  const Claim claim(spare_streams_);
  if (!claim.granted()) return Unavailable("the server has {} streams open", max_streams_);
  return OpenStream(context, stream).Serve(spare_channels_, dispatch);
}

}  // namespace sparsekv
