// One server's state for a group: its members, their mail, and their gradients for the next step.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>
#include <deque>
#include <map>

#include "base/hash.h"
#include "base/status.h"
#include "rpc/group/push_buffer.h"
#include "sparsekv/group.h"

namespace sparsekv {

// A member counts as dead after this fraction of its timeout without a heartbeat. It is below 1, so
// that the others learn the cause before their own waits time out.
inline constexpr double kSilentShare = 0.75;
// A job is live while this run of the server has heard from it within this time. Another job can
// neither replace its groups nor load over its rows.
inline constexpr std::chrono::seconds kLiveTime{5};

// Names ranks in an error message: `trainer 3`, or `ranks 1, 2 of "name"`.
std::string NameRanks(std::string_view group, std::span<const uint32_t> ranks);

// Not thread-safe. GroupHost's mutex guards it.
struct GroupState {
  using Clock = std::chrono::steady_clock;

  struct Mail {
    uint64_t number;    // Assigned by the server. It rises within one run.
    uint64_t sequence;  // Assigned by the sender, so that repeats can be dropped.
    Message message;
    bool lost = false;  // It stands for messages that an earlier run of the server had.
  };

  // One rank of the group.
  struct Seat {
    // These four are written to the log.
    uint64_t member = 0;  // The member's random id, or 0 until someone joins.
    std::chrono::milliseconds timeout{};
    bool left = false;
    uint64_t rounds = 0;  // How many collectives the member is known to have finished.

    Clock::time_point heard = Clock::now();  // The time of the last heartbeat.
    // Until this time the member counts as live. Unlike `heard`, only the member itself moves it.
    Clock::time_point live_until;
    uint64_t last_sequence = 0;  // The sequence of the last message that this member sent.
    std::deque<Mail> inbox;
    std::map<uint32_t, uint64_t> last_posted;  // By sender, the sequence of the last in the inbox.
    std::optional<std::vector<HeldPush>> gradients;  // For the next step.

    void NoteAlive() {
      live_until = Clock::now() +
                   std::min<Clock::duration>(
                       kLiveTime, std::chrono::floor<Clock::duration>(timeout * kSilentShare));
    }
    bool IsLive() const { return !left && Clock::now() < live_until; }
    bool SilentAt(Clock::time_point time) const {
      return member != 0 && !left && time - heard > timeout * kSilentShare;
    }
  };

  // One collective. `data` has what each rank has contributed so far.
  struct Round {
    std::vector<std::optional<std::string>> data;
    size_t bytes = 0;
    Clock::time_point began = Clock::now();
  };

  // The logged fields, as JSON.
  std::string Encode(bool with_mail) const;
  static StatusOr<GroupState> Decode(std::string name, std::string_view json);
  // Takes what is not logged, except the gradients, which were split for other servers.
  void TakeOver(GroupState& earlier);

  // The ranks that have not left, and for which `has` returns false.
  std::vector<uint32_t> Lacking(absl::FunctionRef<bool(uint32_t rank)> has) const;
  // Whether a new member may join this group. If not, it begins a new one.
  bool Admits(std::string_view job, uint32_t size) const;
  // Whether some member has neither left nor timed out.
  bool HasPresentMember() const;
  // See kLiveTime.
  bool IsLive() const;
  bool IsFull() const;
  // The error for another job, which wants to do what `refused` says.
  Status InUse(std::string_view refused) const;
  Status NeverJoined(std::chrono::milliseconds timeout) const;
  // Records a heartbeat. With `check_others`, it fails the group if another member has gone silent.
  void NoteHeartbeat(uint32_t rank, bool check_others);

  // Both are safe to repeat. Gather adds the rank's data to a collective, and returns null until
  // the round is complete. Post queues a message, and returns false if the mailbox is full.
  StatusOr<const Round*> Gather(uint32_t rank, uint64_t round, const std::string* data);
  StatusOr<bool> Post(uint32_t to, uint64_t sequence, Message message);
  // The sender's last message to this rank had this sequence. If that was not posted here, the
  // recipient is told. Returns whether it is.
  bool NoteSent(uint32_t sender, uint32_t to, uint64_t sequence);
  // Whether some member waits for the rank's data in a round that the rank has finished.
  bool LacksPart(uint32_t rank, uint64_t round) const;
  // Drops the rank's mail with numbers up to `after`, and returns the next message, or null.
  const Mail* NextMail(uint32_t rank, uint64_t after);

  std::string name;
  // These four are written to the log. Each sync step is logged as a write by `writer`, with the
  // step's number as its sequence.
  uint64_t id = 0;
  uint64_t writer = 0;
  std::string job;
  std::vector<Seat> seats;

  Status failure;  // The first failure. It is permanent.
  // These two are not logged, so they are false after a restart.
  bool ended = false;     // Every rank has joined and left.
  bool deserted = false;  // No live member remained after the last leave.
  uint64_t steps = 0;     // The sync steps applied.
  bool applying = false;  // The next step is being written to the store.
  size_t gradient_bytes = 0;
  size_t writes_in_progress = 0;
  std::map<uint64_t, Round> rounds;  // The last two.
  // The numbers of this run's mail start at random, so that those of another run match none.
  uint64_t last_mail = RandomId() / 2;
  size_t mail_bytes = 0;
};

// The wall clock. Group ids and the sequences of mail are taken from it, so that they keep rising
// even if a restarted server has forgotten the last one.
uint64_t MicrosecondsNow();

}  // namespace sparsekv
