#include "rpc/client/fanout.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <map>

#include "base/interrupt.h"
#include "engine/request/requests.h"
#include "rpc/wire/security.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// How many calls may be in flight to one server. Each occupies one of the server's threads.
constexpr size_t kCallsPerServer = 8;
constexpr milliseconds kFirstBackoff{10};
constexpr milliseconds kLongestBackoff{1000};
// A recovering server is asked at least this often within a timeout, so that no advance is missed.
constexpr int kRecoveryPollsPerTimeout = 8;

gpr_timespec ToGrpc(Clock::time_point time) {
  const auto left = std::chrono::duration_cast<std::chrono::microseconds>(time - Clock::now());
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(left.count(), GPR_TIMESPAN));
}

// One try of a call. It has one operation on the queue at a time, tagged with `tag`. It fails at
// once if there is no connection, since only then does gRPC give the reason.
class Attempt {
 public:
  Attempt(Call& call, bool retry, Clock::time_point deadline, grpc::CompletionQueue& queue,
          void* tag)
      : call_(call), retry_(retry), tag_(tag) {
    context_.set_deadline(ToGrpc(deadline));
    if (const std::string& token = call.server->authorization(); !token.empty())
      context_.AddMetadata(kTokenHeader, token);
    grpc::GenericStub stub(call.server->channel());
    path_.append(kMethodPrefix).append(call.method);
    if (call.messages == 1) {
      unary_ = stub.PrepareUnaryCall(&context_, path_, call.message(0, retry), &queue);
      unary_->StartCall();
      unary_->Finish(&reply_, &status_, tag);
    } else {
      stage_ = Stage::kWriting;
      stream_ = stub.PrepareCall(&context_, path_, &queue);
      stream_->StartCall(tag);
    }
  }

  // Takes the last operation's outcome. Returns whether the attempt is over.
  bool Advance(bool ok) {
    if (stage_ == Stage::kFinishing) return true;
    if (!ok || stage_ == Stage::kReading) {
      stage_ = Stage::kFinishing;
      stream_->Finish(&status_, tag_);
    } else if (sent_ == call_.messages) {
      stage_ = Stage::kReading;
      stream_->Read(&reply_, tag_);
    } else {
      const grpc::ByteBuffer message = call_.message(sent_++, retry_);
      stream_->Write(
          message,
          sent_ == call_.messages ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
          tag_);
    }
    return false;
  }

  void Cancel() { context_.TryCancel(); }

  const grpc::ByteBuffer& reply() const { return reply_; }
  Status status() const {
    if (Says("Ssl handshake failed") || Says("is not in peer certificate")) {
      return absl::UnauthenticatedError(
          "TLS failed, as it does if either side distrusts the other's certificate, or the server "
          "has none: " +
          status_.error_message());
    }
    return {static_cast<absl::StatusCode>(status_.error_code()), status_.error_message()};
  }
  bool refused_by_server() const {
    return context_.GetServerTrailingMetadata().count(kOwnErrorTrailer) != 0;
  }

  std::optional<RecoveryReport> recovery_report() const {
    if (status_.ok()) return std::nullopt;
    const auto& trailers = context_.GetServerTrailingMetadata();
    const auto found = trailers.find(kRecoveryTrailer);
    if (found == trailers.end()) return std::nullopt;
    return RecoveryReport::Decode({found->second.data(), found->second.size()});
  }

  bool worth_retrying() const {
    if (Says("larger than max")) return false;
    switch (static_cast<grpc::StatusCode>(status().code())) {
      // If Await's handler returns UNAVAILABLE, a member of the group has died, and that is final.
      case grpc::UNAVAILABLE:
        return call_.method != "Await" || !refused_by_server();
      // gRPC itself uses these for some broken connections, and for a server with no free thread.
      case grpc::CANCELLED:
      case grpc::UNKNOWN:
      case grpc::INTERNAL:
      case grpc::RESOURCE_EXHAUSTED:
        return !refused_by_server();
      default:
        return false;
    }
  }

 private:
  enum class Stage : uint8_t { kWriting, kReading, kFinishing };

  // Whether gRPC's own error message contains `phrase`. Some causes have no status code of their
  // own.
  bool Says(std::string_view phrase) const {
    return !status_.ok() && !refused_by_server() &&
           status_.error_message().find(phrase) != std::string::npos;
  }

  Call& call_;
  const bool retry_;
  void* const tag_;
  std::string path_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> unary_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  Stage stage_ = Stage::kFinishing;
  size_t sent_ = 0;
  grpc::ByteBuffer reply_;
  grpc::Status status_;
};

class Fanout {
 public:
  Fanout(std::span<Call> calls, milliseconds timeout, IfRecovering if_recovering)
      : timeout_(timeout), if_recovering_(if_recovering) {
    for (Call& call : calls) {
      const RecoveryDeadline deadline(timeout, call.server->recovery().news());
      targets_.try_emplace(call.server, Target{deadline}).first->second.waiting.push_back(&call);
    }
  }

  ~Fanout() {
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  Status Run() {
    for (size_t i = 0; i < kCallsPerServer; ++i) {
      for (auto& [server, target] : targets_) StartNext(target);
    }
    while (!active_.empty()) {
      if (const Status interrupt = CheckInterrupt(); !interrupt.ok()) {
        GiveUp(interrupt);
        continue;
      }
      Clock::time_point wake = Clock::now() + kInterruptInterval;
      for (Active& active : active_) {
        if (!active.attempt && active.retry_at <= Clock::now()) Try(active);
        if (!active.attempt) wake = std::min(wake, active.retry_at);
      }
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, ToGrpc(wake)) != grpc::CompletionQueue::GOT_EVENT) continue;
      Active& active = *static_cast<Active*>(tag);
      if (active.attempt->Advance(ok)) Conclude(active);
    }
    return failure_;
  }

 private:
  // One server's share of the calls.
  struct Target {
    RecoveryDeadline deadline;
    std::deque<Call*> waiting;
  };

  // A call that has started and is not yet over.
  struct Active {
    Call* call;
    Target* target;
    std::unique_ptr<Attempt> attempt;  // Null between tries.
    Status last_failure;
    std::optional<RecoveryReport> recovery;  // Set if the last try found the server recovering.
    milliseconds backoff = kFirstBackoff;
    Clock::time_point retry_at;
  };

  void StartNext(Target& target) {
    if (target.waiting.empty() || !failure_.ok()) return;
    Try(active_.emplace_back(Active{target.waiting.front(), &target}));
    target.waiting.pop_front();
  }

  void GiveUp(const Status& reason) {
    failure_.Update(reason);
    gave_up_ = true;
    active_.remove_if([](const Active& active) { return !active.attempt; });
    for (const Active& active : active_) active.attempt->Cancel();
  }

  void Try(Active& active) {
    if (!active.last_failure.ok()) active.call->server->ReopenIfFailed();
    // If the server was recovering, give this try a whole timeout. That costs nothing if it still
    // is, since it then answers at once. If it has finished, a nearly expired deadline would make
    // it drop the write.
    const Clock::time_point deadline =
        active.recovery ? Clock::now() + timeout_ : active.target->deadline.end();
    active.attempt = std::make_unique<Attempt>(*active.call, !active.last_failure.ok(), deadline,
                                               queue_, &active);
  }

  // Notes whether the server is recovering, and moves its deadline if the recovery has advanced.
  void FollowRecovery(Active& active, const Attempt& attempt, bool succeeded) {
    Connection& server = *active.call->server;
    active.recovery = attempt.recovery_report();
    if (active.recovery) {
      server.recovery().NoteRecovering(*active.recovery, server.name());
    } else if (succeeded || attempt.refused_by_server()) {
      server.recovery().NoteServing();
    }
    if (if_recovering_ == IfRecovering::kWait && failure_.ok())
      active.target->deadline.Update(server.recovery().news());
  }

  // Returns false if the call must not be tried again.
  bool ScheduleRetry(Active& active, const Status& failure) const {
    const Clock::time_point deadline = active.target->deadline.end();
    if (gave_up_ || Clock::now() >= deadline) return false;
    if (active.recovery) {
      if (if_recovering_ == IfRecovering::kFail) return false;
      active.backoff =
          std::min(active.backoff, std::max(timeout_ / kRecoveryPollsPerTimeout, kFirstBackoff));
    }
    active.last_failure = failure;
    active.retry_at = std::min(Clock::now() + active.backoff, deadline);
    active.backoff = std::min(2 * active.backoff, kLongestBackoff);
    return true;
  }

  // Handles the end of a try: schedules a retry, or finishes the call and starts the next.
  void Conclude(Active& active) {
    Call& call = *active.call;
    Target& target = *active.target;
    const std::unique_ptr<Attempt> attempt = std::move(active.attempt);
    Status status = attempt->status();
    call.refused = attempt->refused_by_server() && !attempt->worth_retrying();
    call.may_have_run |= !attempt->refused_by_server() || absl::IsUnknown(status);
    FollowRecovery(active, *attempt, status.ok());
    if (attempt->worth_retrying() && ScheduleRetry(active, status)) return;
    if (status.ok()) status = call.take_reply(attempt->reply());
    const bool unanswered = !attempt->refused_by_server() &&
                            (absl::IsDeadlineExceeded(status) || attempt->worth_retrying());
    if (unanswered && attempt->worth_retrying()) active.last_failure = status;
    if (active.recovery ? if_recovering_ == IfRecovering::kWait : unanswered)
      status = TimedOut(active);
    // The caller repeats a stale call, which is of no use if another server has failed for good.
    if (IsStale(failure_) && !status.ok()) failure_ = OkStatus();
    failure_.Update(WithContext(status, call.server->name()));
    active_.remove_if([&](const Active& other) { return &other == &active; });
    StartNext(target);
  }

  Status TimedOut(const Active& active) const {
    const double seconds = std::chrono::duration<double>(timeout_).count();
    if (const RecoveryDeadline& deadline = active.target->deadline;
        deadline.saw_too_many_recoveries()) {
      return Unavailable(
          "it keeps restarting, and began {} recoveries during this call; see its log",
          deadline.recoveries());
    }
    if (active.recovery) {
      return Unavailable("its recovery is stuck at {}%, and has not advanced for {} s; see its log",
                         active.recovery->percent, seconds);
    }
    const std::string last = active.last_failure.ok()
                                 ? ""
                                 : fmt::format(" (last error: {})", MessageOf(active.last_failure));
    if (active.call->server->channel()->GetState(false) != GRPC_CHANNEL_READY) {
      // If only one side uses TLS, the server closes the connection without giving a reason.
      const bool never_answered = active.call->server->count() == 0;
      const bool hung_up =
          never_answered &&
          std::ranges::any_of(
              std::array{"closed", "reset", "Broken pipe", "write failed"},
              [&](const char* phrase) { return last.find(phrase) != std::string::npos; });
      return Unavailable(
          "could not connect within {} s{}{}", seconds, last,
          hung_up ? "; check that both sides' TLS settings agree, and the server's log" : "");
    }
    return absl::DeadlineExceededError(fmt::format("no answer within {} s{}", seconds, last));
  }

  const milliseconds timeout_;
  const IfRecovering if_recovering_;
  bool gave_up_ = false;
  grpc::CompletionQueue queue_;
  std::map<Connection*, Target> targets_;
  std::list<Active> active_;
  Status failure_;
};

}  // namespace

Status RunCalls(std::span<Call> calls, std::chrono::milliseconds timeout,
                IfRecovering if_recovering) {
  return Fanout(calls, timeout, if_recovering).Run();
}

}  // namespace sparsekv
