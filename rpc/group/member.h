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

Status CheckRank(uint32_t rank, uint32_t size);
Status CheckTimeout(std::chrono::milliseconds timeout);
// A client's own, or the default.
StatusOr<std::chrono::milliseconds> TimeoutOf(Store& store);

class Member final : public Group {
 public:
  struct Extras {
    bool on_all_servers = false;  // Which writes need.
    uint64_t after = 0;           // The id of a group to wait for the end of, and not replace.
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

  Status Write(std::span<const WriteOp> ops);
  // Returns once every server has applied all members' pushes. One call at a time.
  Status Step(std::span<const WriteOp> pushes);

  // Makes `status`, if it is the first error, that of every later call and of the other members.
  // Returns the first error.
  Status Fail(const Status& status);
  Status failure() const override;
  // Returns `status`, and remembers that a caller has been given it.
  Status Told(const Status& status);
  bool FailureWasTold() const;
  uint64_t id() const { return id_; }
  std::chrono::milliseconds timeout() const { return options_.timeout; }
  RecoveryNews recovery_news() const;

 private:
  v1::Membership Who() const;
  v1::GroupRequest NewRequest() const;
  Status Enter(uint64_t after);
  // Repeats the request until none of the first `servers` is pending, and returns the first's
  // reply. `awaited` completes "trainer 1 did not". A recovering server holds the other members
  // up, so the timeout counts from the last advance of any server's recovery.
  StatusOr<v1::GroupReply> Poll(size_t servers, v1::GroupRequest request,
                                std::chrono::milliseconds timeout, std::string_view awaited,
                                const std::function<Status()>& resend = nullptr);
  void Beat();
  Status CheckPresent() const;

  const std::shared_ptr<GroupLink> link_;
  const Options options_;
  const size_t servers_;
  const uint64_t member_;
  uint64_t id_ = 0;
  uint64_t steps_ = 0;

  // Each keeps calls of one kind apart, and guards their count.
  Mutex gather_mutex_;
  std::atomic<uint64_t> rounds_ = 0;
  Mutex send_mutex_;
  uint64_t sent_ = 0;
  Mutex receive_mutex_;
  std::atomic<uint64_t> received_ = 0;
  std::map<uint32_t, uint64_t> last_sequences_;  // By sender.

  mutable Mutex mutex_;
  Status failure_;    // Guarded by mutex_.
  Status told_;       // Guarded by mutex_.
  bool gone_ = true;  // Guarded by mutex_.
  std::optional<Periodic> heartbeat_;
};

// Runs `work` on rank 0 while the others wait, for as long as it takes and rank 0 lives. All get
// its outcome.
Status OnFirstRank(Group& group, bool is_first, absl::FunctionRef<Status()> work);

// For a wait on a member that is alive, and may have much work left.
inline constexpr std::chrono::hours kLongestTimeout{23};

}  // namespace sparsekv
