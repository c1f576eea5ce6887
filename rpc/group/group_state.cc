#include "rpc/group/group_state.h"

#include <absl/strings/escaping.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/json.h"
#include "engine/state/activity.h"
#include "rpc/group/member.h"

namespace sparsekv {
namespace {

// The limit for a collective's replies together. Each member's reply has all members' data.
constexpr size_t kMaxRoundReplyBytes = kGiB;
constexpr size_t kMaxWaitingMailBytes = 64 * kMiB;
constexpr size_t kMaxNamedRanks = 16;

size_t BytesOfMail(const Message& message) {
  return sizeof(GroupState::Mail) + message.data.size();
}

}  // namespace

uint64_t MicrosecondsNow() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

std::string NameRanks(std::string_view group, std::span<const uint32_t> ranks) {
  const bool trainers = group == kTrainersGroup;
  return fmt::format("{}{} {}{}{}", trainers ? "trainer" : "rank", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.first(std::min(ranks.size(), kMaxNamedRanks)), ", "),
                     ranks.size() > kMaxNamedRanks ? " and more" : "",
                     trainers ? "" : fmt::format(" of \"{}\"", group));
}

std::string GroupState::Encode(bool with_mail) const {
  Json json{{"id", Hex(id)}, {"writer", Hex(writer)}, {"job", job}, {"seats", Json::array()}};
  for (const Seat& seat : seats) {
    Json& entry = json["seats"].emplace_back(
        Json{Hex(seat.member), seat.timeout.count(), seat.left, seat.rounds});
    if (!with_mail) continue;
    Json inbox = Json::array();
    for (const auto& [number, sequence, message, lost] : seat.inbox)
      inbox.push_back(
          {sequence, message.sender, message.tag, absl::Base64Escape(message.data), lost});
    entry.push_back({{"inbox", std::move(inbox)}, {"last_posted", seat.last_posted}});
  }
  return json.dump();
}

StatusOr<GroupState> GroupState::Decode(std::string name, std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  GroupState group{.name = std::move(name)};
  RETURN_IF_ERROR(CatchBadJson([&] {
    group.id = FromHex(json.at("id"));
    group.writer = FromHex(json.at("writer"));
    group.job = json.at("job");
    for (const Json& seat : json.at("seats")) {
      group.seats.push_back({FromHex(seat.at(0)),
                             std::chrono::milliseconds(seat.at(1).get<int64_t>()), seat.at(2),
                             seat.at(3)});
      if (seat.size() <= 4) continue;
      // Some of it may have been received since, which the member sees from the sequences.
      Seat& restored = group.seats.back();
      seat[4].at("last_posted").get_to(restored.last_posted);
      for (const Json& mail : seat[4].at("inbox")) {
        Message message{mail.at(1), mail.at(2)};
        absl::Base64Unescape(mail.at(3).get<std::string>(), &message.data);
        group.mail_bytes += BytesOfMail(message);
        restored.inbox.push_back({++group.last_mail, mail.at(0), std::move(message), mail.at(4)});
      }
    }
    return OkStatus();
  }));
  return group;
}

void GroupState::TakeOver(GroupState& earlier) {
  for (size_t rank = 0; rank < std::min(seats.size(), earlier.seats.size()); ++rank) {
    Seat& old = earlier.seats[rank];
    seats[rank].live_until = old.live_until;
    seats[rank].last_sequence = old.last_sequence;
    seats[rank].inbox = std::exchange(old.inbox, {});
    seats[rank].last_posted = old.last_posted;
  }
  failure.Update(earlier.failure);
  rounds = std::exchange(earlier.rounds, {});
  last_mail = earlier.last_mail;
  mail_bytes = std::exchange(earlier.mail_bytes, 0);
}

std::vector<uint32_t> GroupState::Lacking(absl::FunctionRef<bool(uint32_t rank)> has) const {
  std::vector<uint32_t> ranks;
  for (uint32_t rank = 0; rank < seats.size(); ++rank) {
    if (!seats[rank].left && !has(rank)) ranks.push_back(rank);
  }
  return ranks;
}

// A group with an empty seat has applied no step, so a new member may even take an occupied rank.
// That way a restarted job's trainers end up in one group, in whatever order they arrive.
bool GroupState::Admits(std::string_view joiners_job, uint32_t size) const {
  const auto silent = [now = Clock::now()](const Seat& seat) { return seat.SilentAt(now); };
  return failure.ok() && joiners_job == job && size == seats.size() && !IsFull() &&
         std::ranges::none_of(seats, silent);
}

bool GroupState::IsFull() const { return std::ranges::count(seats, 0, &Seat::member) == 0; }

bool GroupState::IsLive() const {
  return failure.ok() && std::ranges::any_of(seats, &Seat::IsLive);
}

Status GroupState::InUse(std::string_view refused) const {
  const auto live = Lacking([&](uint32_t rank) { return !seats[rank].IsLive(); });
  return FailedPrecondition(
      "cannot {} while {} is running here, with {}; stop that job first, or use other servers",
      refused, job.empty() ? "another job" : "the job " + Quoted(job), NameRanks(name, live));
}

bool GroupState::HasPresentMember() const {
  return failure.ok() && std::ranges::any_of(seats, [now = Clock::now()](const Seat& seat) {
           return seat.member != 0 && !seat.left && !seat.SilentAt(now);
         });
}

Status GroupState::NeverJoined(std::chrono::milliseconds timeout) const {
  const auto absent = Lacking([&](uint32_t rank) { return seats[rank].member != 0; });
  return absl::DeadlineExceededError(fmt::format("{} did not join within {} s",
                                                 NameRanks(name, absent),
                                                 std::chrono::duration<double>(timeout).count()));
}

void GroupState::NoteHeartbeat(uint32_t rank, bool check_others) {
  const Clock::time_point now = Clock::now();
  seats[rank].NoteAlive();
  // If this live member's heartbeat is late too, the server itself was probably paused. Then no
  // member is to blame for its silence.
  if (now - std::exchange(seats[rank].heard, now) > seats[rank].timeout / 2) {
    for (Seat& seat : seats) seat.heard = now;
  }
  if (!check_others) return;
  const auto silent = Lacking([&](uint32_t other) { return !seats[other].SilentAt(now); });
  if (silent.empty()) return;
  failure.Update(Unavailable("{} died or froze: nothing was heard for {:.1f} s",
                             NameRanks(name, silent),
                             std::chrono::duration<double>(now - seats[silent[0]].heard).count()));
}

StatusOr<const GroupState::Round*> GroupState::Gather(uint32_t rank, uint64_t number,
                                                      const std::string* data) {
  Round& round = rounds[number];
  round.data.resize(seats.size());
  if (data != nullptr && !round.data[rank]) {
    round.bytes += data->size();
    if (round.bytes * seats.size() > kMaxRoundReplyBytes) {
      return ResourceExhausted("a collective of {} members may carry {} bytes in all", seats.size(),
                               kMaxRoundReplyBytes / seats.size());
    }
    seats[rank].rounds = std::max(seats[rank].rounds, number - 1);
    round.data[rank] = *data;
  }
  // No member begins a round until all have begun the one before, so only the adjacent rounds
  // matter.
  std::erase_if(rounds, [&](const auto& other) {
    return other.first + 1 < number || other.first > number + 1;
  });
  bool complete = true;
  for (uint32_t other = 0; other < seats.size(); ++other) {
    if (round.data[other]) continue;
    // A member that is still here repeats its part. See LacksPart.
    if (seats[other].left && seats[other].rounds >= number) {
      return DataLoss("the server restarted, and lost the part of {} in a collective",
                      NameRanks(name, {&other, 1}));
    }
    // A collective may wait past the group's timeout for a member that sends heartbeats, but not
    // for a rank that has never joined.
    if (seats[other].member == 0 && Clock::now() - round.began > seats[rank].timeout)
      return NeverJoined(seats[rank].timeout);
    complete &= seats[other].left;
  }
  if (!complete) return nullptr;
  return &round;
}

StatusOr<bool> GroupState::Post(uint32_t to, uint64_t sequence, Message message) {
  if (to >= seats.size())
    return InvalidArgument("there is no rank {} in a group of {}", to, seats.size());
  uint64_t& sent = seats[message.sender].last_sequence;
  if (sequence <= sent) return true;
  if (seats[to].left) return FailedPrecondition("{} has left", NameRanks(name, {&to, 1}));
  if (mail_bytes + BytesOfMail(message) > kMaxWaitingMailBytes) return false;
  sent = sequence;
  mail_bytes += BytesOfMail(message);
  seats[to].last_posted[message.sender] = sequence;
  seats[to].inbox.push_back({++last_mail, sequence, std::move(message)});
  return true;
}

bool GroupState::NoteSent(uint32_t sender, uint32_t to, uint64_t sequence) {
  if (to >= seats.size() || seats[to].left || seats[to].last_posted[sender] >= sequence)
    return false;
  seats[to].last_posted[sender] = sequence;
  seats[to].inbox.push_back({++last_mail, sequence, {sender}, /*lost=*/true});
  mail_bytes += BytesOfMail(seats[to].inbox.back().message);
  return true;
}

bool GroupState::LacksPart(uint32_t rank, uint64_t number) const {
  const auto round = rounds.find(number);
  return round != rounds.end() && rank < round->second.data.size() && !round->second.data[rank];
}

const GroupState::Mail* GroupState::NextMail(uint32_t rank, uint64_t after) {
  std::deque<Mail>& inbox = seats[rank].inbox;
  for (; !inbox.empty() && inbox.front().number <= after && after <= last_mail; inbox.pop_front())
    mail_bytes -= BytesOfMail(inbox.front().message);
  return inbox.empty() ? nullptr : &inbox.front();
}

}  // namespace sparsekv
