#include "engine/job/coordinator.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/interrupt.h"
#include "engine/job/settle.h"

namespace sparsekv {
namespace {

// A long job that a restart cuts short gets this many tries, even if the timeout has passed.
constexpr int kLeastTries = 3;
constexpr int kLongestPauseMs = 50;

// Computes the clock that a shrink gives the variable, from every server's report of its clock.
StatusOr<Counters> PlanClock(const JobSession::Replies& replies, const ShrinkOptions& options) {
  Counters counters;
  uint64_t periods = 0;
  for (const JobMessage& reply : replies) {
    const Json report = Parse(reply);
    const int64_t clock = std::clamp<int64_t>(report.at("clock"), 0, kMaxClock);
    const int64_t origin = std::clamp<int64_t>(report.value("clock_origin", int64_t{0}), 0, clock);
    counters.clock = std::max(counters.clock, clock - origin);
    counters.clock_origin = std::max(counters.clock_origin, origin);
    counters.clock_is_set |= report.contains("clock_origin");
    periods = report.at("periods");
  }
  const int64_t before = counters.users_clock();
  if (counters.clock_is_set) RETURN_IF_ERROR(CheckClockJump(before, periods, options));
  const int64_t periods_passed = std::max(before, options.now.value_or(before + 1)) - before;
  // The first `now` that a user gives says nothing about how long ago the rows were written. So it
  // moves only the clock's origin, and no row gets older. The exception is a `now` just one period
  // ahead, which acts like a shrink without `now`.
  if (counters.clock_is_set || periods_passed == 1) {
    counters.clock += periods_passed;
  } else {
    counters.clock_origin += periods_passed;
  }
  counters.clock_is_set |= options.now.has_value();
  return counters;
}

}  // namespace

StatusOr<Coordinator::Ticket> Coordinator::TakeTicket() {
  {
    const MutexLock lock(mutex_);
    if (closed_) return FailedPrecondition("the store is closed");
    ++tickets_;
  }
  return Ticket(nullptr, [this](void*) {
    const MutexLock lock(mutex_);
    --tickets_;
    ticket_returned_.notify_all();
  });
}

void Coordinator::Close() {
  MutexLock lock(mutex_);
  closed_ = true;
  ticket_returned_.wait(lock,
                        [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return tickets_ == 0; });
}

ViewPtr Coordinator::last_view() const {
  const MutexLock lock(mutex_);
  return view_;
}

// Threads settle side by side, so that none waits out another's timeout as well as its own.
StatusOr<ViewPtr> Coordinator::CurrentView(IfLost if_lost) {
  const ViewPtr known = last_view();
  if (known && !known->outdated) return known;
  ASSIGN_OR_RETURN(const ViewPtr view, Settle(servers_, known.get()));
  Status loss = view->loss;
  if (const Standing& first = view->servers[0];
      loss.ok() && !first.exempt && first.cluster().id == 0) {
    loss = Found(view);
    if (loss.ok()) return Stale("the cluster was only just founded");
    // A client that can only read leaves the founding to another.
    if (absl::IsPermissionDenied(loss)) loss = OkStatus();
    if (!loss.ok() && !absl::IsDataLoss(loss)) return loss;
  }
  if (!loss.ok()) {
    if (if_lost == IfLost::kFail) return loss;
    const auto lost = std::make_shared<View>();
    lost->servers = view->servers;
    lost->receipts = view->receipts;
    lost->epoch = view->epoch;
    lost->loss = loss;
    return lost;
  }
  const MutexLock lock(mutex_);
  if (view_ == known) view_ = view;
  return view_;
}

Status Coordinator::WithView(absl::FunctionRef<Status(const ViewPtr&)> attempt, IfLost if_lost) {
  // It starts at the first Stale, since the call before that may have waited for a recovery.
  std::optional<std::chrono::steady_clock::time_point> deadline;
  for (int tries = 1;; ++tries) {
    const StatusOr<ViewPtr> view = CurrentView(if_lost);
    const Status status = view.ok() ? attempt(*view) : view.status();
    if (!IsStale(status) || servers_.resized()) return status;
    if (view.ok()) (*view)->outdated = true;
    const auto now = std::chrono::steady_clock::now();
    if (!deadline) deadline = now + servers_.timeout();
    if (tries >= kLeastTries && now > *deadline)
      return UnlessStale(status, absl::StatusCode::kUnavailable);
    RETURN_IF_ERROR(CheckInterrupt());
    std::this_thread::sleep_for(
        std::chrono::milliseconds(std::clamp(tries - kLeastTries, 0, kLongestPauseMs)));
  }
}

StatusOr<uint64_t> Coordinator::Shrink(std::string_view name, const ShrinkOptions& options) {
  RETURN_IF_ERROR(CheckName(name));
  RETURN_IF_ERROR(InVariable(CheckShrink(options), name));
  ASSIGN_OR_RETURN(const Ticket ticket, TakeTicket());
  uint64_t dropped = 0;
  const auto shrink = [&](JobSession& session) -> Status {
    ASSIGN_OR_RETURN(const auto clocks, session.Start({{"job", "shrink"}, {"name", name}}));
    const StatusOr<Counters> planned = PlanClock(clocks, options);
    RETURN_IF_ERROR(InVariable(planned.status(), name));
    const int64_t now = planned->users_clock();
    Json command{{"now", now}, {"min_norm", options.min_norm}};
    if (planned->clock_is_set) command["clock_origin"] = planned->clock_origin;
    const auto replies = session.RunOnAll({command.dump()});
    // Starting over would move the clock twice.
    RETURN_IF_ERROR(
        WithContext(UnlessStale(replies.status(), absl::StatusCode::kAborted),
                    fmt::format("the shrink may be partly done; repeat it with now={}", now)));
    for (const JobMessage& reply : *replies) dropped += Parse(reply).at("dropped").get<uint64_t>();
    return OkStatus();
  };
  RETURN_IF_ERROR(WithView([&](const ViewPtr& view) {
    JobSession session(servers_, view);
    return session.EndWith(CatchBadJson([&] { return shrink(session); }));
  }));
  return dropped;
}

}  // namespace sparsekv
