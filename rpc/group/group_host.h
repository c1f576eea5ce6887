// The server's side of groups: it tracks their members, and serves their collectives, mail and sync
// steps. A store in the trainer's process has one too. docs/protocol.md describes the calls.
#pragma once

#include <list>

#include "base/mutex.h"
#include "engine/engine.h"
#include "rpc/group/group_state.h"
#include "sparsekv/v1/sparsekv.pb.h"

namespace sparsekv {

// Thread-safe. The engine must outlive it.
class GroupHost {
 public:
  using Reply = StatusOr<v1::GroupReply>;
  // Called once, under the host's lock, so it must be quick.
  using Answer = std::function<void(Reply)>;

  // Returns the engine's one host, which a server and the communicators in its process share.
  static StatusOr<std::shared_ptr<GroupHost>> Of(Engine& engine);
  explicit GroupHost(Engine& engine) : engine_(engine) {}

  // Takes the mail, the collectives and the failures from the host of a store that a resize has
  // replaced. Call it before any other method.
  void TakeOver(GroupHost& earlier);

  // For a planned change of primary. Logs the unread mail, so that the successor has it, and makes
  // senders wait until ResumeMail.
  Status PauseAndLogMail();
  void ResumeMail() { mail_paused_ = false; }

  // Handles a join or a leave. Both are written to the log, so this may block.
  Reply Meet(const v1::GroupRequest& request);
  // Handles every other action, and returns at once. If the reply would be pending, `answer` may be
  // held back until the group changes or the request's wait_ms has passed.
  void Await(v1::GroupRequest request, Answer answer);
  // Answers the held requests whose wait has expired, or all of them. The host has no thread, so
  // whoever calls Await must call this now and then.
  void EndWaits(bool all = false);

  struct Written {
    Receipt receipt;
    bool step_applied = false;  // The member was the last of its sync step, and so need not wait.
  };
  // Applies a member's write. The pushes of a sync step are held until every member has sent its
  // own.
  StatusOr<Written> Write(const v1::Membership& who, const Origin& origin,
                          std::span<const WriteOp> ops);

  // Refuses a load by anyone but the live job, if there is one. It first waits to see whether that
  // job has just died. See JobRules.
  Status AdmitLoad(uint64_t callers_group, OpenChanges::KeepWaiting keep_waiting);

  // Whether all of a group's members have left. Returns an error if a member has died or never
  // joined, and no new group has replaced this one within the members' timeout.
  StatusOr<bool> Ended(const std::string& name);
  bool HasPresentMember(const std::string& name);

 private:
  using GroupPtr = std::shared_ptr<GroupState>;

  // A request to Await whose answer is held back.
  struct Waiter {
    v1::GroupRequest request;
    GroupState::Clock::time_point until;
    Answer answer;
  };

  // The member's group, or an error if the member or the group has been replaced.
  StatusOr<GroupPtr> Find(const v1::Membership& who) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Reply Join(const v1::Membership& who, const v1::GroupRequest::Join& join, MutexLock& lock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Reply Leave(const v1::Membership& who, uint64_t rounds, MutexLock& lock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Carries out a request to Await. Sets `changed` if waiting requests may now have an answer.
  Reply Serve(const v1::GroupRequest& request, bool& changed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Keeps a member's pushes for the next step.
  Status Hold(GroupState& group, const v1::Membership& who, std::vector<HeldPush> pushes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ApplyStepIfReady(const GroupPtr& group, MutexLock& lock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Releases the lock for the length of a write. The write is counted, so that a group that
  // replaces this one can wait for it.
  StatusOr<Receipt> WriteUnlocked(const Origin& origin, std::span<const WriteOp> ops,
                                  GroupState& group, MutexLock& lock)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Writes the group to the log.
  Status Record(const GroupState& group);
  Reply WithReceipt(v1::GroupReply reply);
  // Answers the waiters whose wait ends by `now`. If a group has `changed`, also answers those
  // whose reply is no longer pending.
  void AnswerWaiters(GroupState::Clock::time_point now, bool changed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Engine& engine_;
  std::atomic<bool> mail_paused_ = false;
  Mutex mutex_;  // It also guards the GroupStates that groups_ and replaced_ point to.
  std::condition_variable write_ended_;
  std::map<std::string, GroupPtr> groups_ ABSL_GUARDED_BY(mutex_);
  // Groups that have been replaced, but still have writes in progress.
  std::vector<GroupPtr> replaced_ ABSL_GUARDED_BY(mutex_);
  std::list<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
