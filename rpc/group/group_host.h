// A store's side of its groups. docs/protocol.md describes the calls.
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

  // A server and the communicators in its process share one.
  static StatusOr<std::shared_ptr<GroupHost>> Of(Engine& engine);
  explicit GroupHost(Engine& engine) : engine_(engine) {}

  // Joins and departures, which go through the log.
  Reply Meet(const v1::GroupRequest& request);
  // Everything else. It returns at once, and answers when there is news or the wait is over.
  void Await(v1::GroupRequest request, Answer answer);
  // Ends the waits that are over, or all of them. Whoever calls Await calls this now and then.
  void EndWaits(bool all = false);

  // A member's write. With a step, it is held until every member has sent theirs.
  StatusOr<Receipt> Write(const v1::Membership& who, const Origin& origin,
                          std::span<const WriteOp> ops);

  // Whether all of a group's members have left. An error if it failed, and was not soon replaced.
  StatusOr<bool> Ended(const std::string& name);
  bool HasLiveMember(const std::string& name);

 private:
  using GroupPtr = std::shared_ptr<GroupState>;
  using Lock = MutexLock;

  struct Waiter {
    v1::GroupRequest request;
    GroupState::Clock::time_point until;
    Answer answer;
  };

  StatusOr<GroupPtr> Find(const v1::Membership& who);
  Reply Join(const v1::Membership& who, const v1::GroupRequest::Join& join, Lock& lock);
  Reply Leave(const v1::Membership& who, uint64_t rounds, Lock& lock);
  Reply Serve(const v1::GroupRequest& request, bool& news);
  Status Hold(GroupState& group, const v1::Membership& who, std::vector<HeldPush> pushes);
  void ApplyStepIfReady(const GroupPtr& group, Lock& lock);
  // Runs a write outside the lock, counted so that a new group can wait for it.
  StatusOr<Receipt> WriteUnlocked(const Origin& origin, std::span<const WriteOp> ops,
                                  GroupState& group, Lock& lock);
  Reply WithReceipt(v1::GroupReply reply);
  void AnswerWaiters(GroupState::Clock::time_point over, bool news);

  Engine& engine_;
  Mutex mutex_;  // Guards the rest, and the groups' contents.
  std::condition_variable write_ended_;
  std::map<std::string, GroupPtr> groups_;
  std::vector<GroupPtr> replaced_;  // While they have writes in progress.
  std::list<Waiter> waiters_;
};

}  // namespace sparsekv
