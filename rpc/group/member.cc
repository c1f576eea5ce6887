#include "rpc/group/member.h"

#include <algorithm>

#include "base/hash.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/logging.h"
#include "rpc/group/group_link.h"
#include "rpc/group/group_state.h"
#include "rpc/group/reduce.h"
#include "rpc/wire/catching.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// A waiting member repeats its request this often, and checks for a failure in between.
constexpr milliseconds kPollTime{400};
constexpr milliseconds kRetryPause{20};
// Heartbeats and aborts must not wait long for a server that is gone.
constexpr milliseconds kBriefTimeout{1000};

milliseconds HeartbeatInterval(milliseconds timeout) {
  return std::clamp(timeout / 16, milliseconds(10), milliseconds(1000));
}

// How often a waiting member asks whether a server is recovering.
milliseconds ProbeInterval(milliseconds timeout) {
  return std::clamp(timeout / 4, kPollTime, milliseconds(5000));
}

}  // namespace

Status CheckRank(uint32_t rank, uint32_t size) {
  if (rank < size && size <= kMaxGroupSize) return OkStatus();
  return InvalidArgument("rank {} of {} is impossible: ranks count from 0, and there may be {}",
                         rank, size, kMaxGroupSize);
}

Status CheckTimeout(milliseconds timeout) {
  if (timeout.count() > 0 && timeout <= kLongestTimeout) return OkStatus();
  return InvalidArgument("the timeout must be above zero, and {} hours at most",
                         kLongestTimeout.count());
}

StatusOr<milliseconds> TimeoutOf(Store& store) {
  ASSIGN_OR_RETURN(const auto link, GroupLink::To(store));
  return link->timeout();
}

StatusOr<std::unique_ptr<Group>> Group::Join(Store& store, const Options& options) {
  return Member::Join(store, options, {});
}

StatusOr<std::unique_ptr<Member>> Member::Join(Store& store, const Options& options,
                                               Extras extras) {
  RETURN_IF_ERROR(CheckTimeout(options.timeout));
  if (!IsUtf8(options.name) || !IsUtf8(options.job))
    return InvalidArgument("the names of a group and a job must be UTF-8");
  ASSIGN_OR_RETURN(const auto link, GroupLink::To(store));
  auto member =
      std::make_unique<Member>(link, options, extras.on_all_servers ? GroupLink::kAllServers : 1);
  RETURN_IF_ERROR(member->JoinServers(extras.after));
  return member;
}

Member::Member(std::shared_ptr<GroupLink> link, Options options, size_t servers)
    : link_(std::move(link)),
      options_(std::move(options)),
      servers_(servers),
      member_id_(RandomId()),
      created_at_(MicrosecondsNow()) {}

Member::~Member() {
  if (const Status left = Member::Leave(); !left.ok())
    LogIfError(left, fmt::format("cannot leave the group \"{}\"", options_.name));
}

RecoveryNews Member::recovery_news() const { return link_->recovery_news(); }

v1::Membership Member::Who() const {
  v1::Membership who;
  who.set_group(options_.name);
  who.set_id(group_id_);
  who.set_rank(options_.rank);
  who.set_member(member_id_);
  return who;
}

v1::GroupRequest Member::NewRequest() const {
  v1::GroupRequest request;
  *request.mutable_session()->mutable_membership() = Who();
  return request;
}

Status Member::JoinServers(uint64_t after) {
  v1::GroupRequest request = NewRequest();
  v1::GroupRequest::Join& join = *request.mutable_join();
  join.set_job(options_.job);
  join.set_size(options_.size);
  join.set_timeout_ms(options_.timeout.count());
  join.set_after(after);
  ASSIGN_OR_RETURN(const v1::GroupReply first, Poll(1, request, options_.timeout, "stop"));
  group_id_ = first.id();
  // Start the heartbeat before joining the other servers. The first server already expects it, and
  // the others may be slow to answer.
  heartbeat_.emplace(HeartbeatInterval(options_.timeout), [this] {
    const auto beat = [this] {
      SendHeartbeat();
      return OkStatus();
    };
    LogIfError(Catching(beat), "cannot send a heartbeat");
  });
  request.mutable_session()->mutable_membership()->set_id(group_id_);
  join.clear_after();
  RETURN_IF_ERROR(link_->Ask({1, servers_}, request, link_->timeout(), nullptr).status());
  const MutexLock lock(mutex_);
  left_ = false;
  return OkStatus();
}

void Member::SendHeartbeat() {
  v1::GroupRequest request = NewRequest();
  request.mutable_heartbeat()->set_after(received_);
  // Repeat the abort with each heartbeat, since the one that Fail sent may have been lost.
  if (const Status failed = failure(); !failed.ok())
    request.set_abort(std::string(MessageOf(failed)));
  request.set_rounds(rounds_);
  {
    const MutexLock lock(mutex_);
    request.mutable_last_sent()->insert(last_sent_.begin(), last_sent_.end());
  }
  bool refused = false;
  const auto replies = link_->Ask({0, 1}, request, kBriefTimeout, &refused);
  if (replies.ok() && (*replies)[0].resend()) RepeatLastPart();
  request.clear_last_sent();
  // The other servers only need to know that we are alive. The first decides if the group has
  // failed.
  link_->Ask({1, servers_}, request, HeartbeatInterval(options_.timeout), nullptr).IgnoreError();
  const MutexLock lock(mutex_);
  if (refused) failure_.Update(replies.status());
}

void Member::RepeatLastPart() {
  MutexLock lock(mutex_);
  const std::shared_ptr<const v1::GroupRequest> request = last_gather_;
  lock.unlock();
  if (request) link_->Ask({0, 1}, *request, kBriefTimeout, nullptr).IgnoreError();
}

StatusOr<v1::GroupReply> Member::Poll(size_t servers, v1::GroupRequest request,
                                      milliseconds timeout, std::string_view awaited,
                                      const std::function<Status()>& resend) {
  RecoveryDeadline deadline(timeout, link_->recovery_news());
  // Time spent waiting for a server to answer. It does not count against the other members.
  Clock::duration excused{};
  const auto time_left = [&] { return deadline.end() + excused - Clock::now(); };
  const auto follow_recoveries = [&] {
    const bool advanced = deadline.Update(link_->recovery_news());
    if (advanced) excused = {};
    if (request.has_gather()) request.mutable_gather()->set_recovery_advanced(advanced);
  };
  const milliseconds probe_interval = ProbeInterval(std::min(timeout, options_.timeout));
  std::optional<Clock::time_point> first_answer;
  for (Clock::time_point probe_at = Clock::now() + probe_interval;;) {
    const Clock::time_point asked = Clock::now();
    if (request.has_join() && first_answer)
      request.mutable_join()->set_waited_ms((asked - *first_answer) / milliseconds(1));
    const auto left = std::chrono::ceil<milliseconds>(time_left());
    request.set_wait_ms(std::clamp(left, milliseconds(0), kPollTime).count());
    ASSIGN_OR_RETURN(std::vector<v1::GroupReply> replies,
                     link_->Ask({0, servers}, request, link_->timeout() + kPollTime, nullptr));
    const Clock::time_point answered = Clock::now();
    first_answer = first_answer.value_or(answered);
    const auto pending = std::ranges::find_if(replies, &v1::GroupReply::pending);
    if (pending == replies.end()) return std::move(replies[0]);
    RETURN_IF_ERROR(request.has_join() ? OkStatus() : CheckPresent());
    RETURN_IF_ERROR(CheckInterrupt());
    const bool resending = resend && std::ranges::any_of(replies, &v1::GroupReply::resend);
    if (resending) RETURN_IF_ERROR(resend());
    // The replies reveal only the recoveries of the servers that we poll, so ask the others too.
    if (servers < link_->server_count() && Clock::now() >= probe_at) {
      link_->ProbeRecoveries();
      probe_at = Clock::now() + probe_interval;
    }
    follow_recoveries();
    if (const auto spent = answered - std::max(asked, deadline.start());
        spent > 2 * kPollTime && excused < link_->timeout()) {
      excused += spent;
    }
    // The server itself limits the wait to see whether the last job is still alive.
    const bool waiting_out_job = request.has_join() && pending->missing().empty();
    if (waiting_out_job || time_left() > Clock::duration::zero()) {
      if (!resending) std::this_thread::sleep_until(asked + kRetryPause);
      continue;
    }
    const std::span missing(pending->missing().data(), pending->missing().size());
    return absl::DeadlineExceededError(
        fmt::format("{} did not {} within {} s",
                    missing.empty() ? "the group" : NameRanks(options_.name, missing), awaited,
                    std::chrono::duration<double>(timeout).count()));
  }
}

Status Member::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

Status Member::NoteReported(const Status& status) {
  if (status.ok()) return status;
  const MutexLock lock(mutex_);
  if (failure_.ok() || reported_ != failure_) reported_ = status;
  return status;
}

bool Member::FailureWasReported() const {
  const MutexLock lock(mutex_);
  return !failure_.ok() && reported_ == failure_;
}

Status Member::CheckPresent() const {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(failure_);
  return left_ ? FailedPrecondition("this member has left \"{}\"", options_.name) : OkStatus();
}

Status Member::Fail(const Status& status) {
  if (status.ok()) return status;
  {
    const MutexLock lock(mutex_);
    if (!failure_.ok()) return failure_;
    if (left_) return status;
    failure_ = status;
  }
  v1::GroupRequest request = NewRequest();
  request.set_abort(std::string(MessageOf(status)));
  link_->Ask({0, servers_}, request, kBriefTimeout, nullptr).IgnoreError();
  return status;
}

StatusOr<std::vector<std::optional<std::string>>> Member::AllGather(std::string_view data,
                                                                    Timeout timeout) {
  RETURN_IF_ERROR(CheckTimeout(timeout.value_or(options_.timeout)));
  if (data.size() > kMaxGroupMessageBytes)
    return InvalidArgument("a collective takes {} MiB from a member at most",
                           kMaxGroupMessageBytes / kMiB);
  const MutexLock one_at_a_time(gather_mutex_);
  RETURN_IF_ERROR(NoteReported(CheckPresent()));
  const auto request = std::make_shared<v1::GroupRequest>(NewRequest());
  request->mutable_gather()->set_round(rounds_ + 1);
  request->mutable_gather()->set_data(std::string(data));
  StatusOr<v1::GroupReply> reply =
      Poll(1, *request, timeout.value_or(options_.timeout), "reach the collective");
  RETURN_IF_ERROR(NoteReported(Fail(reply.status())));
  {
    const MutexLock lock(mutex_);
    last_gather_ = request;
  }
  ++rounds_;
  std::vector<std::optional<std::string>> all;
  for (v1::GroupReply::Gathered& each : *reply->mutable_gathered())
    all.push_back(each.has_data() ? std::optional(std::move(*each.mutable_data())) : std::nullopt);
  if (all.size() != options_.size || !all[options_.rank])
    return DataLoss("the reply to a collective is malformed");
  return all;
}

Status Group::AllReduce(std::span<double> values, Reduction reduction, Timeout timeout) {
  ASSIGN_OR_RETURN(const auto all, AllGather(AsText(std::as_bytes(values)), timeout));
  std::vector<Bytes> members;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (!all[rank]) continue;
    if (all[rank]->size() != values.size_bytes()) {
      return InvalidArgument("rank {} has {} values to reduce, and this one {}", rank,
                             all[rank]->size() / sizeof(double), values.size());
    }
    members.push_back(AsBytes(*all[rank]));
  }
  std::ranges::copy(Reduce<double>(members, reduction), values.begin());
  return OkStatus();
}

Status Member::Send(uint32_t rank, int64_t tag, std::string_view data) {
  if (data.size() > kMaxGroupMessageBytes)
    return InvalidArgument("a message may have {} MiB at most", kMaxGroupMessageBytes / kMiB);
  const MutexLock one_at_a_time(send_mutex_);
  RETURN_IF_ERROR(NoteReported(CheckPresent()));
  v1::GroupRequest request = NewRequest();
  v1::Mail& mail = *request.mutable_send();
  mail.set_rank(rank);
  // The sequence comes from the clock, so that it still rises if another member takes over this
  // rank.
  sent_ = std::max(sent_ + 1, MicrosecondsNow());
  mail.set_sequence(sent_);
  mail.set_tag(tag);
  mail.set_data(std::string(data));
  MutexLock lock(mutex_);
  if (last_sent_.contains(rank)) (*request.mutable_last_sent())[rank] = last_sent_[rank];
  lock.unlock();
  RETURN_IF_ERROR(NoteReported(
      Poll(1, std::move(request), options_.timeout, "make room in its full mailbox").status()));
  lock.lock();
  last_sent_[rank] = sent_;
  return OkStatus();
}

StatusOr<Message> Member::Receive(Timeout timeout) {
  if (timeout != milliseconds(0)) RETURN_IF_ERROR(CheckTimeout(timeout.value_or(options_.timeout)));
  const MutexLock one_at_a_time(receive_mutex_);
  RETURN_IF_ERROR(NoteReported(CheckPresent()));
  for (;;) {
    v1::GroupRequest request = NewRequest();
    request.mutable_receive()->set_after(received_);
    StatusOr<v1::GroupReply> reply =
        Poll(1, std::move(request), timeout.value_or(options_.timeout), "send a message");
    RETURN_IF_ERROR(NoteReported(reply.status()));
    v1::Mail& mail = *reply->mutable_mail();
    received_ = mail.number();
    uint64_t& last = last_sequences_[mail.rank()];
    if (mail.lost()) {
      // Those messages may have been received, by this member or by an earlier one in its rank.
      if (mail.sequence() <= (last != 0 ? last : created_at_)) continue;
      last = mail.sequence();
      const uint32_t sender = mail.rank();
      return NoteReported(DataLoss("server 0 restarted or failed over, and lost messages from {}",
                                   NameRanks(options_.name, {&sender, 1})));
    }
    if (mail.sequence() <= last) continue;
    last = mail.sequence();
    return Message{mail.rank(), mail.tag(), std::move(*mail.mutable_data())};
  }
}

Status Member::Write(std::span<const WriteOp> ops) {
  RETURN_IF_ERROR(CheckPresent());
  return link_->WriteAs(Who(), ops).status();
}

Status Member::Step(std::span<const WriteOp> pushes) {
  RETURN_IF_ERROR(CheckPresent());
  v1::GroupRequest request = NewRequest();
  request.mutable_step();
  request.mutable_session()->mutable_membership()->set_step(++steps_);
  const v1::Membership& who = request.session().membership();
  const StatusOr<bool> applied = link_->WriteAs(who, pushes);
  if (!applied.ok() || *applied) return Fail(applied.status());
  // A server that restarts forgets the gradients that it held, and asks for them again.
  const auto resend = [&] { return link_->WriteAs(who, pushes).status(); };
  return Fail(
      Poll(servers_, request, options_.timeout, fmt::format("reach step {}", steps_), resend)
          .status());
}

Status Member::Leave() {
  {
    const MutexLock lock(mutex_);
    if (std::exchange(left_, true)) return OkStatus();
  }
  v1::GroupRequest request = NewRequest();
  request.mutable_leave()->set_rounds(rounds_);
  if (failure().ok()) RepeatLastPart();
  // After a failure, do not tell the servers that we leave. That would look like a normal finish.
  const Status status = failure().ok()
                            ? link_->Ask({0, servers_}, request, link_->timeout(), nullptr).status()
                            : OkStatus();
  heartbeat_.reset();
  // Wait for the calls in progress, which end at their next poll. The caller may then close the
  // store.
  const MutexLock no_gather(gather_mutex_);
  const MutexLock no_send(send_mutex_);
  const MutexLock no_receive(receive_mutex_);
  return status;
}

void Member::Abort(std::string_view reason) {
  if (CheckPresent().ok()) Fail(Aborted("{}", reason)).IgnoreError();
  Leave().IgnoreError();
}

Status OnFirstRank(Group& group, bool is_first, absl::FunctionRef<Status()> work) {
  const Status own = is_first ? work() : OkStatus();
  if (absl::IsCancelled(own)) group.Abort(MessageOf(own));
  const std::string outcome = static_cast<char>(own.code()) + std::string(MessageOf(own));
  ASSIGN_OR_RETURN(const auto all, group.AllGather(outcome, kLongestTimeout));
  if (!all[0] || all[0]->empty())
    return FailedPrecondition("rank 0 has left, or made another call");
  return {static_cast<absl::StatusCode>(all[0]->front()), all[0]->substr(1)};
}

}  // namespace sparsekv
