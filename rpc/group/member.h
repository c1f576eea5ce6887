// The implementation of Group, with the extra calls that a communicator needs.
#pragma once

#include <atomic>
#include <map>

#include "base/mutex.h"
#include "base/status.h"
#include "base/threads.h"
#include "rpc/wire/recovery_watch.h"
#include "sparsekv/group.h"

namespace sparsekv {

class GroupLink;
namespace v1 {
class GroupReply;
class GroupRequest;
class Membership;
}  // namespace v1

// The group that communicators join.
inline constexpr std::string_view kTrainersGroup = "trainers";

Status CheckRank(uint32_t rank, uint32_t size);
Status CheckTimeout(std::chrono::milliseconds timeout);
// The store's timeout if it is a client, and otherwise a group's default timeout.
StatusOr<std::chrono::milliseconds> TimeoutOf(Store& store);

class Member final : public Group {
 public:
  struct Extras {
    bool on_all_servers = false;  // Join every server, as Write and Step require.
    // If the current group has this id, wait for it to end instead of replacing it.
    uint64_t after = 0;
  };

  static StatusOr<std::unique_ptr<Member>> Join(Store& store, const Options& options,
                                                Extras extras);
  Member(std::shared_ptr<GroupLink> link, Options options, size_t servers);
  ~Member() override;

  StatusOr<std::vector<std::optional<std::string>>> AllGather(std::string_view data,
                                                              Timeout timeout) override;
  Status Send(uint32_t rank, int64_t tag, std::string_view data) override;
  StatusOr<Message> Receive(Timeout timeout) override;
  Status Leave() override;
  void Abort(std::string_view reason) override;

  // Like Store::Write, but refused once this member has been replaced.
  Status Write(std::span<const WriteOp> ops);
  // Takes a sync step: returns once every server has applied the average of all members' pushes.
  // Calls must not overlap.
  Status Step(std::span<const WriteOp> pushes);

  // Does nothing if `status` is OK. Otherwise it fails the group, so that later calls and the other
  // members get the error too. Returns the group's first error.
  Status Fail(const Status& status);
  Status failure() const override;
  // Returns `status`, and records that the user has seen it. Communicator::Stop returns a failure
  // only if the user has not.
  Status NoteReported(const Status& status);
  bool FailureWasReported() const;
  uint64_t id() const { return group_id_; }
  std::chrono::milliseconds timeout() const { return options_.timeout; }
  RecoveryNews recovery_news() const;

 private:
  v1::Membership Who() const;
  v1::GroupRequest NewRequest() const;
  Status JoinServers(uint64_t after);
  // Sends the request to the first `servers` servers until no reply is pending, and returns server
  // 0's reply. `awaited` completes the timeout's message, "trainer 1 did not ...". `resend` runs
  // when a server asks for a step's pushes again. A recovering server delays the other members too,
  // so the timeout restarts whenever any server's recovery makes progress.
  StatusOr<v1::GroupReply> Poll(size_t servers, v1::GroupRequest request,
                                std::chrono::milliseconds timeout, std::string_view awaited,
                                const std::function<Status()>& resend = nullptr);
  void SendHeartbeat();
  // Gives server 0 this member's data for its last collective again. After a restart or a failover,
  // other members may still be waiting for it there.
  void RepeatLastPart();
  // An error if the group has failed, or this member has left.
  Status CheckPresent() const;

  const std::shared_ptr<GroupLink> link_;
  const Options options_;
  const size_t servers_;      // How many servers it joins: one, or all.
  const uint64_t member_id_;  // This member's random id.
  uint64_t group_id_ = 0;     // The group's id, set during Join.
  uint64_t steps_ = 0;
  const uint64_t created_at_;  // See MicrosecondsNow.

  // These let only one AllGather, one Send and one Receive run at a time. rounds_ and received_
  // change only under their mutexes, but are atomic because Leave and the heartbeat read them.
  Mutex gather_mutex_;
  std::atomic<uint64_t> rounds_ = 0;
  Mutex send_mutex_;
  uint64_t sent_ ABSL_GUARDED_BY(send_mutex_) = 0;
  Mutex receive_mutex_;
  std::atomic<uint64_t> received_ = 0;
  // The last sequence received from each sender, to drop messages that arrive twice.
  std::map<uint32_t, uint64_t> last_sequences_ ABSL_GUARDED_BY(receive_mutex_);

  mutable Mutex mutex_;
  Status failure_ ABSL_GUARDED_BY(mutex_);
  Status reported_ ABSL_GUARDED_BY(mutex_);
  bool left_ ABSL_GUARDED_BY(mutex_) = true;
  // The request of the last collective that was finished.
  std::shared_ptr<const v1::GroupRequest> last_gather_ ABSL_GUARDED_BY(mutex_);
  std::map<uint32_t, uint64_t> last_sent_ ABSL_GUARDED_BY(mutex_);  // By recipient, a sequence.
  std::optional<Periodic> heartbeat_;
};

// Runs `work` on rank 0, and returns its outcome on every rank. The others wait for as long as rank
// 0 is alive.
Status OnFirstRank(Group& group, bool is_first, absl::FunctionRef<Status()> work);

// In effect no timeout. It is for waits on a live member that may have much work left.
inline constexpr std::chrono::hours kLongestTimeout{23};

}  // namespace sparsekv
