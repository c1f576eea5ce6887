#include "rpc/group/group_host.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "base/interrupt.h"
#include "engine/request/requests.h"
#include "rpc/group/member.h"
#include "rpc/wire/wire.h"

namespace sparsekv {
namespace {

using Clock = GroupState::Clock;
using Request = v1::GroupRequest;
using std::chrono::milliseconds;

constexpr size_t kMaxGroups = 64;
constexpr size_t kMaxWaiters = 16 * kMaxGroupSize;
constexpr milliseconds kLongestAwait{1000};
constexpr size_t kMaxReasonBytes = 1000;

Status CheckJoin(const v1::Membership& who, const Request::Join& join) {
  if (!CheckName(who.group()).ok() || join.job().size() > kMaxNameBytes || who.member() == 0) {
    return InvalidArgument("a group needs a name, and it and the job's may have {} bytes at most",
                           kMaxNameBytes);
  }
  return CheckRank(who.rank(), join.size());
}

v1::GroupReply Pending(std::span<const uint32_t> missing = {}) {
  v1::GroupReply reply;
  reply.set_pending(true);
  reply.mutable_missing()->Assign(missing.begin(), missing.end());
  return reply;
}

std::vector<uint32_t> LackingGradients(const GroupState& group) {
  return group.Lacking([&](uint32_t rank) { return group.seats[rank].gradients.has_value(); });
}

GroupHost::Reply ServeGather(GroupState& group, uint32_t rank, const Request::Gather& gather) {
  // A member cannot connect while any server is recovering, so restart the wait for it to join.
  if (gather.recovery_advanced()) group.rounds[gather.round()].began = Clock::now();
  ASSIGN_OR_RETURN(
      const GroupState::Round* round,
      group.Gather(rank, gather.round(), gather.has_data() ? &gather.data() : nullptr));
  if (round == nullptr) {
    const auto& data = group.rounds[gather.round()].data;
    return Pending(group.Lacking([&](uint32_t other) { return data[other].has_value(); }));
  }
  v1::GroupReply reply;
  for (const std::optional<std::string>& data : round->data) {
    v1::GroupReply::Gathered& gathered = *reply.add_gathered();
    if (data) gathered.set_data(*data);
  }
  return reply;
}

// The reply to a member that would replace `group`, or nothing if it may.
std::optional<GroupHost::Reply> ProtectLiveGroup(const GroupState& group, uint32_t rank,
                                                 const Request::Join& join) {
  if (!group.IsLive()) return std::nullopt;
  if (join.job() == group.job && join.size() == group.seats.size()) {
    // This rank has finished, and begins again before the others have.
    if (group.seats[rank].left) return Pending(group.Lacking([](uint32_t) { return false; }));
    // This rank has died and is restarted. The group could not go on without it.
    if (!group.seats[rank].IsLive()) return std::nullopt;
  }
  if (milliseconds(join.waited_ms()) < kLiveTime) return Pending();
  return group.InUse(fmt::format("start a new group of \"{}\"", group.name));
}

v1::GroupReply ServeReceive(GroupState& group, uint32_t rank, uint64_t after) {
  const GroupState::Mail* mail = group.NextMail(rank, after);
  if (mail == nullptr) return Pending();
  v1::GroupReply reply;
  v1::Mail& out = *reply.mutable_mail();
  out.set_rank(mail->message.sender);
  out.set_number(mail->number);
  out.set_sequence(mail->sequence);
  out.set_lost(mail->lost);
  out.set_tag(mail->message.tag);
  out.set_data(mail->message.data);
  return reply;
}

}  // namespace

StatusOr<std::shared_ptr<GroupHost>> GroupHost::Of(Engine& engine) {
  return engine.SharedGroupHost([&]() -> StatusOr<std::shared_ptr<GroupHost>> {
    const auto host = std::make_shared<GroupHost>(engine);
    ASSIGN_OR_RETURN(const auto records, engine.Groups());
    const MutexLock lock(host->mutex_);
    for (const auto& [name, json] : records) {
      ASSIGN_OR_RETURN(GroupState group, GroupState::Decode(name, json));
      const StatusOr<uint64_t> steps = engine.LastSequence(group.writer);
      group.steps = steps.value_or(0);
      group.failure = steps.status();
      host->groups_[name] = std::make_shared<GroupState>(std::move(group));
    }
    return host;
  });
}

void GroupHost::TakeOver(GroupHost& earlier) {
  const MutexLock earlier_lock(earlier.mutex_);
  const MutexLock lock(mutex_);
  for (const auto& [name, old] : earlier.groups_) {
    const auto found = groups_.find(name);
    if (found != groups_.end() && found->second->id == old->id) found->second->TakeOver(*old);
  }
}

// The caller is inside a call of the engine, and so must not wait for the mutex. See AdmitLoad.
Status GroupHost::PauseAndLogMail() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  mail_paused_ = true;
  for (const auto deadline = Clock::now() + kLiveTime; !mutex_.try_lock();) {
    if (Clock::now() > deadline) return Stale("the trainers' groups are busy");
    std::this_thread::yield();
  }
  const std::lock_guard lock(mutex_, std::adopt_lock);
  for (const auto& [name, group] : groups_) RETURN_IF_ERROR(Record(*group));
  return OkStatus();
}

Status GroupHost::Record(const GroupState& group) {
  return engine_.RecordGroup(group.name, group.Encode(/*with_mail=*/mail_paused_));
}

StatusOr<GroupHost::GroupPtr> GroupHost::Find(const v1::Membership& who) {
  const auto found = groups_.find(who.group());
  if (found == groups_.end() || found->second->id < who.id())
    return DataLoss("it restarted without its data, and does not know the group \"{}\"",
                    who.group());
  const GroupPtr& group = found->second;
  if (group->id != who.id() || who.rank() >= group->seats.size() ||
      group->seats[who.rank()].member != who.member() || who.member() == 0) {
    return Aborted("a new group of \"{}\" has replaced this one", who.group());
  }
  return group;
}

GroupHost::Reply GroupHost::WithReceipt(v1::GroupReply reply) {
  ASSIGN_OR_RETURN(const Receipt receipt, engine_.LatestReceipt());
  ToProto(receipt, *reply.mutable_receipt());
  return reply;
}

GroupHost::Reply GroupHost::Meet(const Request& request) {
  const v1::Membership& who = request.session().membership();
  MutexLock lock(mutex_);
  if (request.has_join()) return Join(who, request.join(), lock);
  if (request.has_leave()) return Leave(who, request.leave().rounds(), lock);
  return InvalidArgument("Meet takes a join or a leave");
}

// A member joins the first server with id 0, and that server picks the current group or begins a
// new one. The member then joins the other servers with the id that it got.
GroupHost::Reply GroupHost::Join(const v1::Membership& who, const Request::Join& join,
                                 MutexLock& lock) {
  RETURN_IF_ERROR(CheckJoin(who, join));
  const auto found = groups_.find(who.group());
  const GroupPtr old = found == groups_.end() ? nullptr : found->second;
  if (!old && groups_.size() >= kMaxGroups)
    return ResourceExhausted("a store may have groups of {} names at most", kMaxGroups);
  if (old && who.id() != 0 && who.id() < old->id) return Find(who).status();

  const bool same_size = old && old->seats.size() == join.size();
  const bool has_seat = same_size && old->seats[who.rank()].member == who.member();
  const bool keeps_group =
      same_size &&
      (who.id() != 0 ? who.id() == old->id : has_seat || old->Admits(join.job(), join.size()));
  if (old && !keeps_group && join.after() == old->id && old->HasPresentMember())
    return Pending(old->Lacking([](uint32_t) { return false; }));
  if (old && !keeps_group && who.id() == 0) {
    if (std::optional<Reply> reply = ProtectLiveGroup(*old, who.rank(), join)) return *reply;
  }

  GroupPtr group = old;
  if (!keeps_group) {
    const uint64_t id =
        who.id() != 0 ? who.id() : std::max(MicrosecondsNow(), old ? old->id + 1 : 0);
    // All servers derive the same writer, so that a cut can match their steps.
    const uint64_t writer = HashText(fmt::format("{} {}", id, who.group()));
    group = std::make_shared<GroupState>(GroupState{who.group(), id, writer, join.job(),
                                                    std::vector<GroupState::Seat>(join.size())});
  }
  if (!keeps_group || !has_seat) {
    GroupState::Seat& seat = group->seats[who.rank()];
    GroupState::Seat before = std::exchange(seat, {who.member(), milliseconds(join.timeout_ms())});
    seat.inbox.swap(before.inbox);
    seat.last_posted = before.last_posted;
    if (const Status logged = Record(*group); !logged.ok()) {
      seat.inbox.swap(before.inbox);
      seat = std::move(before);
      return logged;
    }
    seat.NoteAlive();
    group->deserted = false;
    if (old && old != group && old->writes_in_progress != 0) replaced_.push_back(old);
    for (auto& [number, round] : group->rounds) round.data[who.rank()].reset();
    groups_[who.group()] = group;
    AnswerWaiters(Clock::now(), /*changed=*/true);
  }
  // Wait for the replaced groups' writes. The new member may load a save next, and an old write
  // must not be applied on top of that.
  const auto old_writes_ended = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::erase_if(replaced_, [](const GroupPtr& each) { return each->writes_in_progress == 0; });
    return replaced_.empty();
  };
  if (!write_ended_.wait_for(lock, kLongestWait, old_writes_ended)) {
    return Aborted("the old group's writes did not end within {} s", kLongestWait.count());
  }
  v1::GroupReply reply;
  reply.set_id(group->id);
  return WithReceipt(std::move(reply));
}

GroupHost::Reply GroupHost::Leave(const v1::Membership& who, uint64_t rounds, MutexLock& lock) {
  const StatusOr<GroupPtr> found = Find(who);
  // The member has been replaced, so nobody is waiting for it to leave.
  if (absl::IsAborted(found.status())) return v1::GroupReply();
  ASSIGN_OR_RETURN(const GroupPtr group, found);
  GroupState::Seat& seat = group->seats[who.rank()];
  const bool had_left = std::exchange(seat.left, true);
  seat.rounds = rounds;
  if (const Status logged = Record(*group); !logged.ok()) {
    seat.left = had_left;
    return logged;
  }
  group->NextMail(who.rank(), group->last_mail);
  group->ended = std::ranges::all_of(group->seats, &GroupState::Seat::left);
  group->deserted = !group->HasPresentMember();
  ApplyStepIfReady(group, lock);
  AnswerWaiters(Clock::now(), /*changed=*/true);
  return WithReceipt({});
}

StatusOr<GroupHost::Written> GroupHost::Write(const v1::Membership& who, const Origin& origin,
                                              std::span<const WriteOp> ops) {
  std::vector<HeldPush> pushes;
  for (const WriteOp& op : who.step() == 0 ? ops.first(0) : ops) {
    if (op.kind != WriteKind::kPush || op.columns.empty() || op.columns[0].name != kWeights)
      return InvalidArgument("a step may hold only pushes");
    for (const ColumnIn& column : std::span(op.columns).subspan(1)) {
      RETURN_IF_ERROR(CheckTallyName(column.name));
    }
    pushes.push_back(HeldPush::Copy(op));
  }
  MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const GroupPtr group, Find(who));
  if (who.step() == 0) {
    ASSIGN_OR_RETURN(const Receipt receipt, WriteUnlocked(origin, ops, *group, lock));
    return Written{receipt};
  }
  // Ignore pushes for a failed group, or for a step that is already applied or being applied. The
  // member learns of a failure when it waits for the step.
  if (group->failure.ok() && who.step() > group->steps + (group->applying ? 1 : 0)) {
    RETURN_IF_ERROR(Hold(*group, who, std::move(pushes)));
    ApplyStepIfReady(group, lock);
  }
  ASSIGN_OR_RETURN(const Receipt receipt, engine_.LatestReceipt());
  return Written{receipt, who.step() <= group->steps};
}

Status GroupHost::Hold(GroupState& group, const v1::Membership& who, std::vector<HeldPush> pushes) {
  if (who.step() != group.steps + 1)
    return DataLoss("it has applied {} steps of the trainers, not {}", group.steps, who.step() - 1);
  GroupState::Seat& seat = group.seats[who.rank()];
  if (seat.gradients || seat.left) return OkStatus();
  const size_t bytes = group.gradient_bytes + BytesOfPushes(OpsOf(pushes));
  if (bytes > kMaxRequestBytes) {
    return ResourceExhausted("all trainers' gradients for a step may take {} MiB on one server",
                             kMaxRequestBytes / kMiB);
  }
  group.gradient_bytes = bytes;
  seat.gradients = std::move(pushes);
  return OkStatus();
}

void GroupHost::ApplyStepIfReady(const GroupPtr& group, MutexLock& lock) {
  if (group->applying || !group->failure.ok() || !LackingGradients(*group).empty()) return;
  std::vector<std::vector<HeldPush>> trainers;
  for (GroupState::Seat& seat : group->seats) {
    if (seat.gradients) trainers.push_back(*std::exchange(seat.gradients, std::nullopt));
  }
  if (trainers.empty()) return;
  group->applying = true;
  const std::vector<HeldPush> pushes = Average(std::move(trainers));
  const Origin origin{.writer = group->writer,
                      .sequence = group->steps + 1,
                      .servers = engine_.options().server_count};
  const Status applied = WriteUnlocked(origin, OpsOf(pushes), *group, lock).status();
  group->applying = false;
  group->gradient_bytes = 0;
  if (applied.ok()) ++group->steps;
  // After Stale, the members are asked for their pushes again, and finish the undecided change.
  if (!applied.ok() && !IsStale(applied))
    group->failure.Update(WithContext(applied, fmt::format("step {}", group->steps + 1)));
  AnswerWaiters(Clock::now(), /*changed=*/true);
}

// Clang cannot tell that the `lock` parameter holds mutex_, so it checks only the callers.
StatusOr<Receipt> GroupHost::WriteUnlocked(const Origin& origin, std::span<const WriteOp> ops,
                                           GroupState& group,
                                           MutexLock& lock) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  ++group.writes_in_progress;
  lock.unlock();
  const absl::Cleanup relock = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    lock.lock();
    --group.writes_in_progress;
    write_ended_.notify_all();
  };
  return engine_.WriteFrom(origin, ops);
}

GroupHost::Reply GroupHost::Serve(const Request& request, bool& changed) {
  const v1::Membership& who = request.session().membership();
  ASSIGN_OR_RETURN(const GroupPtr group, Find(who));
  const uint32_t rank = who.rank();
  const bool was_healthy = group->failure.ok();
  if (request.has_heartbeat()) {
    group->NoteHeartbeat(rank, engine_.options().server_index == 0);
    group->NextMail(rank, request.heartbeat().after());
  }
  if (request.has_abort()) {
    group->failure.Update(Aborted("{} failed: {}", NameRanks(group->name, {&rank, 1}),
                                  std::string_view(request.abort()).substr(0, kMaxReasonBytes)));
  }
  changed = was_healthy && !group->failure.ok();
  for (const auto& [to, sequence] : request.last_sent())
    changed |= group->NoteSent(rank, to, sequence);

  // A step, collective or message that was complete before the group failed still succeeds.
  if (request.has_step() && who.step() <= group->steps) return WithReceipt({});
  Reply reply = v1::GroupReply();
  if (request.has_gather()) {
    reply = ServeGather(*group, rank, request.gather());
    changed = request.gather().has_data() && reply.ok() && !reply->pending();
  } else if (request.has_receive()) {
    reply = ServeReceive(*group, rank, request.receive().after());
  } else if (!group->failure.ok()) {
    return group->failure;
  } else if (request.has_send() && mail_paused_) {
    reply = Pending();
  } else if (request.has_send()) {
    const v1::Mail& mail = request.send();
    ASSIGN_OR_RETURN(const bool posted,
                     group->Post(mail.rank(), mail.sequence(), {rank, mail.tag(), mail.data()}));
    reply->set_pending(!posted);
    changed |= posted;
  } else if (request.has_heartbeat()) {
    reply->set_resend(group->LacksPart(rank, request.rounds()));
  } else if (request.has_step()) {
    reply = Pending(group->applying ? std::vector<uint32_t>() : LackingGradients(*group));
    reply->set_resend(!group->applying && !group->seats[rank].gradients);
  }
  if (reply.ok() && reply->pending()) RETURN_IF_ERROR(group->failure);
  return reply;
}

void GroupHost::Await(Request request, Answer answer) {
  const MutexLock lock(mutex_);
  bool changed = false;
  Reply reply = Serve(request, changed);
  if (changed) AnswerWaiters(Clock::now(), /*changed=*/true);
  // A send that found the mailbox full is answered at once. Holding the request would keep its
  // message in memory, beyond the mailbox's limit.
  if (!reply.ok() || !reply->pending() || reply->resend() || request.has_send() ||
      request.wait_ms() == 0 || waiters_.size() >= kMaxWaiters) {
    return answer(std::move(reply));
  }
  if (request.has_gather()) delete request.mutable_gather()->release_data();
  const auto until = Clock::now() + std::min(milliseconds(request.wait_ms()), kLongestAwait);
  waiters_.push_back({std::move(request), until, std::move(answer)});
}

void GroupHost::AnswerWaiters(Clock::time_point now, bool changed) {
  waiters_.remove_if([&](const Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!changed && waiter.until > now) return false;
    bool unused = false;
    Reply reply = Serve(waiter.request, unused);
    if (reply.ok() && reply->pending() && waiter.until > now) return false;
    waiter.answer(std::move(reply));
    return true;
  });
}

void GroupHost::EndWaits(bool all) {
  const MutexLock lock(mutex_);
  AnswerWaiters(all ? Clock::time_point::max() : Clock::now(), /*changed=*/false);
}

StatusOr<bool> GroupHost::Ended(const std::string& name) {
  const MutexLock lock(mutex_);
  const auto found = groups_.find(name);
  if (found == groups_.end()) return false;
  const GroupState& group = *found->second;
  // A silent member counts as gone only after one more timeout, which leaves time to restart it.
  const auto now = Clock::now();
  const auto gone = group.Lacking(
      [&](uint32_t rank) { return !group.seats[rank].SilentAt(now - group.seats[rank].timeout); });
  if (gone.empty()) {
    const auto& last = *std::ranges::max_element(
        group.seats, {}, [](const GroupState::Seat& seat) { return seat.heard + seat.timeout; });
    const bool stranded = group.deserted && !group.ended && now > last.heard + last.timeout;
    return stranded ? StatusOr<bool>(group.NeverJoined(last.timeout)) : group.ended;
  }
  return group.failure.ok() ? Unavailable("{} died or froze", NameRanks(name, gone))
                            : group.failure;
}

// Clang cannot follow a lock that is only tried.
Status GroupHost::AdmitLoad(uint64_t callers_group,
                            OpenChanges::KeepWaiting keep_waiting) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const Clock::time_point refuse_at = Clock::now() + kLiveTime;
  for (;;) {
    // The load is inside a call of the engine, and others call the engine while they hold mutex_.
    // So waiting for the mutex here could deadlock with the engine's Close.
    const bool locked = mutex_.try_lock();
    if (locked) {
      const std::lock_guard lock(mutex_, std::adopt_lock);
      const auto found = groups_.find(std::string(kTrainersGroup));
      if (found == groups_.end()) return OkStatus();
      const GroupState& group = *found->second;
      // A job that is still gathering may load its checkpoint before its last rank joins.
      if (group.id == callers_group || !group.IsFull() || !group.IsLive()) return OkStatus();
      if (Clock::now() >= refuse_at) return group.InUse("load");
    }
    std::this_thread::sleep_for(locked ? kInterruptInterval : milliseconds(1));
    RETURN_IF_ERROR(keep_waiting());
  }
}

bool GroupHost::HasPresentMember(const std::string& name) {
  const MutexLock lock(mutex_);
  const auto found = groups_.find(name);
  return found != groups_.end() && found->second->HasPresentMember();
}

}  // namespace sparsekv
