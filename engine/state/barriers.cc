#include "engine/state/barriers.h"

#include <algorithm>

#include "base/threads.h"
#include "engine/request/requests.h"

namespace sparsekv {
namespace {

// A change is normally decided and finished within two fsyncs.
constexpr std::chrono::milliseconds kDoubtPatience{500};
// Each waiting call takes one of a server's threads, and the call that lowers the barrier needs
// one.
constexpr size_t kMaxWaiting = 256;

}  // namespace

Barriers::Barrier::Barrier(Barriers& owner, Kind kind, Scope scope)
    : owner_(owner), kind_(kind), scope_(std::move(scope)) {
  const MutexLock lock(owner_.mutex_);
  owner_.raised_.push_back(this);
  owner_.any_raised_ = true;
}

Barriers::Barrier::~Barrier() {
  const MutexLock lock(owner_.mutex_);
  owner_.raised_.remove(this);
  owner_.any_raised_ = !owner_.raised_.empty();
  owner_.changed_.notify_all();
}

void Barriers::Barrier::LetThrough(Sequences writes) {
  const MutexLock lock(owner_.mutex_);
  let_through_ = std::move(writes);
  owner_.changed_.notify_all();
}

bool Barriers::Stops(const Barrier& barrier, const Origin& origin, std::span<const WriteOp> ops) {
  const auto passing = barrier.let_through_.find(origin.writer);
  if (passing != barrier.let_through_.end() && passing->second == origin.sequence) return false;
  const Scope& scope = barrier.scope_;
  return !scope ||
         std::ranges::any_of(ops, [&](const WriteOp& op) { return scope->contains(op.variable); });
}

const Barriers::Barrier* Barriers::Find(Test stops) const {
  const auto found =
      std::ranges::find_if(raised_, [&](const Barrier* each) { return stops(*each); });
  return found == raised_.end() ? nullptr : *found;
}

Status Barriers::Await(Test stops, bool can_retry) const {
  if (!any_raised_) return OkStatus();
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  MutexLock lock(mutex_);
  while (const Barrier* barrier = Find(stops)) {
    const bool in_doubt = barrier->kind_ == Kind::kDoubt;
    const auto until = in_doubt ? barrier->raised_at_ + kDoubtPatience : deadline;
    if (std::chrono::steady_clock::now() >= until) {
      return in_doubt ? Stale("a change of the variable is waiting for server 0's decision")
                      : Unavailable("waited {} s for a configure to rewrite the rows, or for a cut",
                                    kLongestWait.count());
    }
    if (waiting_ >= kMaxWaiting && can_retry)
      return Unavailable("{} calls are waiting for a cut", waiting_);
    ++waiting_;
    changed_.wait_until(lock, until);
    --waiting_;
  }
  return OkStatus();
}

bool Barriers::BlocksWrite(const Origin& origin, std::span<const WriteOp> ops) const {
  if (!any_raised_) return false;
  const MutexLock lock(mutex_);
  return Find([&](const Barrier& barrier) { return Stops(barrier, origin, ops); }) != nullptr;
}

Status Barriers::AwaitWrite(const Origin& origin, std::span<const WriteOp> ops) const {
  // A write without a deadline is a sync step, or comes from this process. Nobody would repeat it.
  const bool can_retry = origin.deadline != Origin().deadline;
  return Await([&](const Barrier& barrier) { return Stops(barrier, origin, ops); }, can_retry);
}

Status Barriers::AwaitDecision(std::optional<std::string_view> name) const {
  return Await(
      [&](const Barrier& barrier) {
        return barrier.kind_ == Kind::kDoubt &&
               (!name || !barrier.scope_ || barrier.scope_->contains(*name));
      },
      /*can_retry=*/true);
}

}  // namespace sparsekv
