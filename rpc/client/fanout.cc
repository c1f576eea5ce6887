#include "rpc/client/fanout.h"

#include <absl/container/inlined_vector.h>
#include <grpcpp/channel.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <map>

#include "base/interrupt.h"
#include "engine/request/requests.h"
#include "rpc/client/streams.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// How many calls may be in flight to one server. Each occupies one of the server's threads.
constexpr size_t kCallsPerServer = 8;
constexpr milliseconds kTurnAtQueue{1};
constexpr milliseconds kFirstBackoff{10};
constexpr milliseconds kLongestBackoff{1000};
// Under etcd, a new primary may be ready at any moment.
constexpr milliseconds kLongestBackoffForPrimary{40};
// A call that takes longer makes the client ask whether its share has a new primary.
constexpr milliseconds kSuspiciousWait{500};
// A recovering server is asked at least this often within a timeout, so that no advance is missed.
constexpr int kRecoveryPollsPerTimeout = 8;

class Fanout {
 public:
  Fanout(std::span<Call> calls, milliseconds timeout, IfRecovering if_recovering,
         StreamSet& streams, bool use_streams)
      : timeout_(timeout),
        if_recovering_(if_recovering),
        streams_(streams),
        use_streams_(use_streams) {
    for (Call& call : calls) {
      const RecoveryDeadline deadline(timeout, call.server->recovery().news());
      targets_.try_emplace(call.server, Target{deadline}).first->second.waiting.push_back(&call);
    }
  }

  // Attempts are left only after an exception. The queue must give up their operations before they
  // are destroyed.
  ~Fanout() {
    GiveUp(absl::CancelledError());
    for (const Active& active : active_) {
      if (active.attempt->socket() >= 0) continue;
      void* tag = nullptr;
      bool ok = false;
      streams_.queue().Next(&tag, &ok);
    }
  }

  Status Run() {
    for (size_t i = 0; i < kCallsPerServer; ++i) {
      for (auto& [server, target] : targets_) StartNext(target);
    }
    while (!active_.empty()) {
      if (const Status interrupt = CheckInterrupt(); !interrupt.ok()) {
        interrupted_ = true;
        GiveUp(interrupt);
        continue;
      }
      if (!gave_up_ && WasResized()) {
        GiveUp(absl::CancelledError());
        continue;
      }
      Clock::time_point wake = Clock::now() + kInterruptInterval;
      for (Active& active : active_) {
        if (active.call->server->follows_primary()) WatchPrimary(active);
        if (!active.attempt && active.retry_at <= Clock::now()) Try(active);
        if (!active.attempt) wake = std::min(wake, active.retry_at);
        if (!active.attempt || !active.streamed) continue;
        const Clock::time_point deadline = active.target->deadline.end();
        if (Clock::now() >= deadline) {
          active.attempt->Cancel();
        } else {
          wake = std::min(wake, deadline);
        }
      }
      streams_.wait().For(
          [&](bool may_sleep) { return AdvanceSome(may_sleep ? wake : Clock::now()); });
    }
    if (!failure_.ok() && !interrupted_ && WasResized()) return Stale("the cluster was resized");
    return ended_early_ ? OkStatus() : failure_;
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
    // Only a first try goes on a stream. A plain RPC says more about why it has failed.
    bool tried = false;
    bool streamed = false;  // Of the latest try.
    bool sent = false;      // Some try may have reached the server.
    Status last_failure;
    std::optional<RecoveryReport> recovery;  // Set if the last try found the server recovering.
    milliseconds backoff = kFirstBackoff;
    Clock::time_point retry_at;
    // Of the latest try.
    Clock::time_point tried_at;
    uint64_t moves = 0;  // See Connection::moves.
  };

  // All connections of a cluster are marked together.
  bool WasResized() const { return targets_.begin()->first->resized; }

  // A primary that is frozen or cut off gives no error, so only the map can end the wait.
  static void WatchPrimary(Active& active) {
    if (!active.attempt) return;
    const Connection& server = *active.call->server;
    if (const uint64_t moves = server.moves(); std::exchange(active.moves, moves) != moves) {
      active.attempt->Cancel();
    } else if (Clock::now() > active.tried_at + kSuspiciousWait) {
      server.NoteTrouble();
    }
  }

  // Waits until some attempt can advance, or until `wake`. One wait cannot cover both sockets and
  // the queue, so if attempts wait on both, it takes short turns at each. Returns whether any
  // attempt advanced.
  bool AdvanceSome(Clock::time_point wake) {
    absl::InlinedVector<pollfd, 8> sockets;
    absl::InlinedVector<Active*, 8> local;
    bool on_queue = false;
    for (Active& active : active_) {
      if (active.attempt && active.attempt->socket() >= 0) {
        sockets.push_back({active.attempt->socket(), POLLIN, 0});
        local.push_back(&active);
      } else if (active.attempt) {
        on_queue = true;
      }
    }
    if (!sockets.empty()) {
      const auto wait = std::chrono::ceil<milliseconds>(wake - Clock::now()).count();
      const int ready =
          poll(sockets.data(), sockets.size(), on_queue || wait < 0 ? 0 : static_cast<int>(wait));
      for (size_t i = 0; i < sockets.size(); ++i) {
        if (sockets[i].revents != 0) Advance(*local[i], true);
      }
      if (ready != 0 || !on_queue) return ready > 0;
      wake = std::min(wake, Clock::now() + kTurnAtQueue);
    }
    void* tag = nullptr;
    bool ok = false;
    if (streams_.queue().AsyncNext(&tag, &ok, ToGrpc(wake)) != grpc::CompletionQueue::GOT_EVENT)
      return false;
    Advance(*static_cast<Active*>(tag), ok);
    return true;
  }

  void Advance(Active& active, bool ok) {
    // Held here, so that an exception leaves no attempt that waits for nothing.
    std::unique_ptr<Attempt> attempt = std::move(active.attempt);
    if (attempt->Advance(ok)) return Conclude(active, std::move(attempt));
    active.attempt = std::move(attempt);
  }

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
    active.tried_at = Clock::now();
    active.moves = active.call->server->moves();
    // If the server was recovering, give this try a whole timeout. That costs nothing if it still
    // is, since it then answers at once. If it has finished, a nearly expired deadline would make
    // it drop the write.
    const Clock::time_point deadline =
        active.recovery ? Clock::now() + timeout_ : active.target->deadline.end();
    if (!std::exchange(active.tried, true) && use_streams_)
      active.attempt = streams_.Start(*active.call, deadline, &active);
    active.streamed = active.attempt != nullptr;
    if (!active.streamed)
      active.attempt =
          Attempt::Plain(*active.call, active.sent, deadline, streams_.queue(), &active);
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
    if (const Connection& server = *active.call->server; server.follows_primary()) {
      server.NoteTrouble();
      if (absl::IsDataLoss(server.outage())) return false;
      active.backoff = std::min(active.backoff, kLongestBackoffForPrimary);
    }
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
  void Conclude(Active& active, std::unique_ptr<Attempt> attempt) {
    Call& call = *active.call;
    Target& target = *active.target;
    Status status = attempt->status();
    call.refused = attempt->refused_by_server() && !attempt->worth_retrying();
    active.sent |= attempt->sent();
    call.may_have_run |=
        attempt->sent() && (!attempt->refused_by_server() || absl::IsUnknown(status));
    const bool broke_off =
        active.streamed && attempt->worth_retrying() && !attempt->refused_by_server();
    if (broke_off && !gave_up_) return Try(active);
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
    attempt.reset();  // Frees its stream for the next call.
    if (status.ok() && call.ends_all) {
      ended_early_ = true;
      GiveUp(absl::CancelledError());
    }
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
    if (const Status outage = active.call->server->outage(); !outage.ok()) {
      if (absl::IsDataLoss(outage)) return outage;
      if (!active.last_failure.ok())
        return Unavailable("gave up after {} s{}: {}", seconds, last, MessageOf(outage));
    }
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
  StreamSet& streams_;
  const bool use_streams_;
  bool gave_up_ = false;
  bool interrupted_ = false;
  bool ended_early_ = false;
  std::map<Connection*, Target> targets_;
  std::list<Active> active_;
  Status failure_;
};

}  // namespace

Status RunCalls(std::span<Call> calls, std::chrono::milliseconds timeout,
                IfRecovering if_recovering) {
  StreamSet only_queue(/*share_memory=*/false);
  return Fanout(calls, timeout, if_recovering, only_queue, /*use_streams=*/false).Run();
}

Status RunCalls(std::span<Call> calls, std::chrono::milliseconds timeout, StreamPool& pool) {
  std::unique_ptr<StreamSet> streams = pool.Take();
  const Status status =
      Fanout(calls, timeout, IfRecovering::kWait, *streams, /*use_streams=*/true).Run();
  pool.GiveBack(std::move(streams));
  return status;
}

}  // namespace sparsekv
