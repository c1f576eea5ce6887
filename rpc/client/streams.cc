#include "rpc/client/streams.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>

#include "rpc/wire/frames.h"
#include "rpc/wire/local_channel.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kLongestIdle{1500};
// A stream ends after this long, so that a frozen client cannot hold a server's thread for ever. It
// takes no new calls in the second half of that time.
constexpr std::chrono::minutes kLifetime{30};
constexpr std::chrono::milliseconds kPollInterval{500};
constexpr std::chrono::seconds kPauseAfterRefusal{1};

bool TravelsInFrames(const Call& call) {
  // The server acknowledges each message of a call. Over a network, that would leave the line idle.
  if (call.messages > 1) return call.server->shares_memory;
  return call.method == "Read" || call.method == "Write" || call.method == "Prefetch";
}

}  // namespace

// The client's end of one call of Exchange. Destroying it cancels that call.
class Stream {
 public:
  Stream(Connection& to, grpc::CompletionQueue& queue) : server(to) {
    context.set_deadline(ToGrpc(opened_at + kLifetime));
    to.Authorize(context);
    static const auto* const path = new std::string(fmt::format("{}Exchange", kMethodPrefix));
    rpc = grpc::GenericStub(to.channel()).PrepareCall(&context, *path, &queue);
  }

  MutableBytes shared() const { return local ? local->memory() : MutableBytes(); }

  Connection& server;
  const uint64_t moves = server.moves();
  const Clock::time_point opened_at = Clock::now();
  Clock::time_point used_at;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> rpc;
  std::unique_ptr<LocalChannel> local;  // If set, it carries the frames in place of `rpc`.
};

// A stream whose call was cancelled or broke off is never used again, since its server may still
// write to the shared memory.
class StreamedAttempt final : public Attempt {
 public:
  // `stream` is an idle one, or null.
  StreamedAttempt(StreamSet& set, std::unique_ptr<Stream> stream, Call& call,
                  Clock::time_point deadline, void* tag)
      : set_(set), stream_(std::move(stream)), call_(call), deadline_(deadline), tag_(tag) {
    if (stream_) {
      SendNext();
    } else {
      stream_ = std::make_unique<Stream>(*call.server, set.queue_);
      stream_->rpc->StartCall(tag);
    }
  }

  ~StreamedAttempt() override {
    if (!answered_ || cancelled_) return;
    stream_->used_at = Clock::now();
    set_.idle_.push_back(std::move(stream_));
  }

  int socket() const override { return stream_->local ? stream_->local->socket() : -1; }

  bool Advance(bool ok) override {
    if (stream_->local) ok = stream_->local->Receive(received_);
    if (!ok) return BreakOff();
    if (stage_ == Stage::kReading) {
      if (!UnpackFrame(received_, stream_->shared(), reply_).ok()) return BreakOff();
      if (sent_ != 0 && !reply_.frame.more()) return answered_ = true;
    }
    if (cancelled_) return true;
    if (stage_ == Stage::kReading && receiver_) taken_ = receiver_->Take();
    if (stage_ == Stage::kStarting) {
      SendOpening();
    } else if (stage_ == Stage::kWriting) {
      stage_ = Stage::kReading;
      stream_->rpc->Read(&received_, tag_);
    } else if (receiver_ && taken_) {
      receiver_.reset();
      v1::Frame frame;
      frame.set_took_channel(true);
      Send(Pack(frame));
      stage_ = Stage::kConfirming;
    } else {
      if (sent_ == call_.messages) return BreakOff();
      if (sent_ == 0) FinishOpening();
      SendNext();
    }
    return false;
  }

  void Cancel() override {
    if (std::exchange(cancelled_, true)) return;
    stream_->context.TryCancel();
    if (stream_->local) stream_->local->HangUp();
  }

  Status status() const override {
    if (answered_)
      return {static_cast<absl::StatusCode>(reply_.frame.code()), reply_.frame.error()};
    if (Clock::now() >= deadline_) return absl::DeadlineExceededError("the deadline has passed");
    return Unavailable("the stream broke off");
  }
  const grpc::ByteBuffer& reply() const override { return reply_.message; }
  bool refused_by_server() const override { return answered_ && reply_.frame.code() != 0; }
  bool sent() const override { return sent_ != 0; }
  bool worth_retrying() const override { return absl::IsUnavailable(status()); }

 private:
  enum class Stage : uint8_t { kStarting, kWriting, kReading, kConfirming };

  bool BreakOff() {
    if (sent_ == 0) call_.server->no_streams_until = Clock::now() + kPauseAfterRefusal;
    return true;
  }

  // Returns false if the frame has certainly not gone out. Either way, Advance comes next.
  bool Send(const grpc::ByteBuffer& frame) {
    stage_ = stream_->local ? Stage::kReading : Stage::kWriting;
    if (!stream_->local) {
      stream_->rpc->Write(frame, tag_);
    } else if (!stream_->local->Send(frame)) {
      stream_->local->HangUp();
      return false;
    }
    return true;
  }

  void SendOpening() {
    v1::Frame frame;
    if (set_.share_memory_) {
      frame.set_receiver(receiver_.emplace().name());
      frame.set_secret(receiver_->secret());
    }
    Send(Pack(frame));
  }

  void FinishOpening() {
    receiver_.reset();
    stream_->local = std::move(taken_);
    call_.server->shares_memory = stream_->local != nullptr;
  }

  void SendNext() {
    v1::Frame frame;
    frame.set_method(std::string(call_.method));
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
    frame.set_timeout_ms(std::max<int64_t>(left.count(), 0));
    const grpc::ByteBuffer message = call_.message(sent_, /*retry=*/false);
    frame.set_more(sent_ + 1 < call_.messages);
    if (Send(PackFrame(frame, message, stream_->shared()))) ++sent_;
  }

  StreamSet& set_;
  std::unique_ptr<Stream> stream_;
  Call& call_;
  const Clock::time_point deadline_;
  void* const tag_;
  // These two are set only while a new stream is being opened.
  std::optional<ChannelReceiver> receiver_;
  std::unique_ptr<LocalChannel> taken_;
  Stage stage_ = Stage::kStarting;
  size_t sent_ = 0;  // Of the call's messages.
  bool answered_ = false;
  bool cancelled_ = false;
  grpc::ByteBuffer received_;
  Unframed reply_;
};

StreamSet::StreamSet(bool share_memory) : share_memory_(share_memory) {}

StreamSet::~StreamSet() {
  idle_.clear();
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) {
  }
}

std::unique_ptr<Attempt> StreamSet::Start(Call& call, Clock::time_point deadline, void* tag) {
  if (!TravelsInFrames(call)) return nullptr;
  std::unique_ptr<Stream> stream;
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const auto& each) {
    return &each->server == call.server && each->moves == call.server->moves();
  });
  if (found != idle_.rend()) {
    stream = std::move(*found);
    idle_.erase(std::next(found).base());
  } else if (Clock::now() < call.server->no_streams_until.load()) {
    return nullptr;
  }
  return std::make_unique<StreamedAttempt>(*this, std::move(stream), call, deadline, tag);
}

bool StreamSet::CloseStale() {
  const Clock::time_point now = Clock::now();
  // gRPC reads its connections only while some thread polls, and drops one whose ping seems to go
  // unanswered. Nothing else polls while streams are idle, or have local channels.
  if (now >= polled_at_ + kPollInterval) {
    polled_at_ = now;
    void* tag = nullptr;
    bool ok = false;
    queue_.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
  }
  std::erase_if(idle_, [now](const std::unique_ptr<Stream>& stream) {
    return now > stream->used_at + kLongestIdle || now > stream->opened_at + kLifetime / 2;
  });
  return !idle_.empty();
}

std::unique_ptr<StreamSet> StreamPool::Take() {
  const MutexLock lock(mutex_);
  if (idle_.empty()) return std::make_unique<StreamSet>(share_memory_);
  std::unique_ptr<StreamSet> set = std::move(idle_.back());
  idle_.pop_back();
  return set;
}

void StreamPool::GiveBack(std::unique_ptr<StreamSet> set) {
  // The closer may never find a busy thread's set in the pool.
  if (!set->CloseStale()) return;
  const MutexLock lock(mutex_);
  idle_.push_back(std::move(set));
}

void StreamPool::CloseStale() {
  const MutexLock lock(mutex_);
  std::erase_if(idle_, [](const std::unique_ptr<StreamSet>& set) { return !set->CloseStale(); });
}

}  // namespace sparsekv
