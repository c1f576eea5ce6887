// One server's record of a group: who is in it, their mail, and their gradients for a step.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>
#include <deque>
#include <map>

#include "base/status.h"
#include "rpc/group/push_buffer.h"
#include "sparsekv/group.h"

namespace sparsekv {

// A member may be silent for this share of its timeout, so that the others hear of it in time.
inline constexpr double kSilentShare = 0.75;

// "trainer 3" or "ranks 1, 2 of "name"".
std::string NameRanks(std::string_view group, std::span<const uint32_t> ranks);

// Not thread-safe.
struct GroupState {
  using Clock = std::chrono::steady_clock;

  struct Mail {
    uint64_t number;  // Rises, across restarts too.
    uint64_t sequence;
    Message message;
  };

  struct Seat {
    // Logged.
    uint64_t member = 0;  // 0 until someone joins.
    std::chrono::milliseconds timeout{};
    bool left = false;
    uint64_t rounds = 0;  // The collectives that it is known to have finished.

    Clock::time_point heard = Clock::now();
    uint64_t messages_sent = 0;
    std::deque<Mail> inbox;
    std::optional<std::vector<HeldPush>> gradients;  // For the next step.

    bool SilentAt(Clock::time_point time) const {
      return member != 0 && !left && time - heard > timeout * kSilentShare;
    }
  };

  struct Round {
    std::vector<std::optional<std::string>> data;
    size_t bytes = 0;
    Clock::time_point began = Clock::now();
  };

  // The logged fields, as JSON.
  std::string Encode() const;
  static StatusOr<GroupState> Decode(std::string name, std::string_view json);

  // The ranks that have not left, and of which `has` is false.
  std::vector<uint32_t> Lacking(absl::FunctionRef<bool(uint32_t rank)> has) const;
  // Whether a joiner may take a seat here, and need not begin a new group.
  bool Admits(std::string_view job, uint32_t size) const;
  bool HasLiveMember() const;
  Status NeverJoined(std::chrono::milliseconds timeout) const;
  // With `judge`, it fails the group if another member has gone silent.
  void Hear(uint32_t rank, bool judge);

  // Each is safe to repeat. Gather returns null until the round is complete, and Post false if the
  // mailbox is full.
  StatusOr<const Round*> Gather(uint32_t rank, uint64_t round, const std::string* data);
  StatusOr<bool> Post(uint32_t to, uint64_t sequence, Message message);
  // Drops the mail up to `after`, and returns the next if there is any.
  const Mail* Collect(uint32_t rank, uint64_t after);

  std::string name;
  // Logged. Steps are logged as the writes of `writer`.
  uint64_t id = 0;
  uint64_t writer = 0;
  std::string job;
  std::vector<Seat> seats;

  Status failure;  // The first.
  // While this server ran, every member left; or every member that had joined did.
  bool ended = false;
  bool deserted = false;
  uint64_t steps = 0;
  bool applying = false;
  size_t gradient_bytes = 0;
  size_t writes_in_progress = 0;
  std::map<uint64_t, Round> rounds;  // The last two.
  uint64_t last_mail = 0;
  size_t mail_bytes = 0;
};

// Group ids and mail numbers start here, so that they rise even if a server forgets the last.
uint64_t MicrosecondsNow();

}  // namespace sparsekv
