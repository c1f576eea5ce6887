#include "rpc/replica/primary.h"

#include "base/logging.h"
#include "rpc/replica/log_sender.h"
#include "rpc/replica/resize_job.h"
#include "rpc/wire/misdirected.h"

namespace sparsekv {
namespace {

constexpr std::chrono::milliseconds kTendInterval{50};
constexpr std::chrono::milliseconds kCheckInterval{250};
constexpr std::chrono::seconds kClaimTimeout{15};

}  // namespace

Primary::Primary(std::shared_ptr<Engine> store, std::shared_ptr<LiveMembership> membership,
                 uint64_t reign, Dialer dial, NextCopy& next_copy)
    : store_(std::move(store)),
      membership_(std::move(membership)),
      reign_(reign),
      dial_(std::move(dial)),
      next_copy_(next_copy),
      began_standing_in_(membership_->Read(&Membership::standing_in)),
      checker_(store_->data_directory()->state()) {}

Primary::~Primary() = default;

Status Primary::Start() {
  // A backup's log may reach back beyond the files of loads that it has kept, and a stand-in logs
  // nothing about the files of its first load.
  DataDirectory& directory = *store_->data_directory();
  ASSIGN_OR_RETURN(const RecoveryPoint point,
                   ReadRecoveryPoint(directory.files(), directory.root()));
  oldest_start_ = began_standing_in_ ? directory.log().last_position() + 1 : point.position;
  RETURN_IF_ERROR(store_->BecomePrimary(*this));
  tender_.emplace(kTendInterval, [this] {
    TendSenders();
    AdjustBrake();
  });
  tender_->Wake();
  check_timer_.emplace(kCheckInterval, [this] { CheckRows(); });
  return OkStatus();
}

void Primary::Stop() {
  check_timer_.reset();
  tender_.reset();
  senders_.clear();
  cancelled_.clear();
}

void Primary::TendSenders() {
  std::map<ServerId, std::string> addresses;
  membership_->Read([&](const Membership& rules) {
    if (rules.reign() != reign_) return;
    for (const ServerId id : rules.Followers()) addresses[id] = rules.map().servers.at(id).address;
  });
  for (auto sender = senders_.begin(); sender != senders_.end();) {
    const auto wanted = addresses.find(sender->first);
    if (wanted != addresses.end() && wanted->second == sender->second->address()) {
      ++sender;
      continue;
    }
    cancelled_.emplace_back(std::move(sender->second))->Cancel();
    sender = senders_.erase(sender);
  }
  std::erase_if(cancelled_, [](const auto& sender) { return sender->ended(); });

  for (const auto& [id, address] : addresses) {
    std::unique_ptr<LogSender>& sender = senders_[id];
    if (!sender) {
      sender = std::make_unique<LogSender>(
          *store_->data_directory(), *membership_, id, dial_(address),
          LogSender::Settings{oldest_start_, found_slow_.erase(id) != 0});
    }
    if (!sender->IsTooSlow()) continue;
    membership_->Change([&, backup = id](Membership& rules) {
      if (!rules.Awaits(backup)) return;
      rules.NoteUnfit(backup, "it was too slow, and held up writes");
      found_slow_.insert(backup);
    });
  }
}

void Primary::AdjustBrake() {
  const std::vector<ServerId> awaited = membership_->Read(&Membership::Report).awaited;
  std::optional<uint64_t> least_sent;
  for (const auto& [id, sender] : senders_) {
    const std::optional<uint64_t> sent = sender->TakeSentBytes();
    if (sent && !Contains(awaited, id)) least_sent = std::min(*sent, least_sent.value_or(*sent));
  }
  // A recovery point shortens the log.
  const uint64_t before = std::exchange(log_bytes_, store_->data_directory()->log_bytes());
  brake_.Adjust(log_bytes_ - std::min(log_bytes_, before), least_sent);
}

void Primary::CheckRows() {
  const std::vector<ServerId> backups = membership_->Read(&Membership::Report).awaited;
  if (std::exchange(checked_backups_, backups) != backups) checker_.Restart();
  if (backups.empty()) return;
  // A failing disk shows in the calls and in the background errors too.
  CatchBadJson([this] { return checker_.CheckSome(); }).IgnoreError();
}

Status Primary::CheckLease(std::chrono::milliseconds patience, uint64_t job) const {
  bool reigns = false;
  bool sealed = false;
  const bool decided = membership_->Await(patience, [&](const Membership& rules) {
    reigns = rules.reign() == reign_;
    sealed = rules.sealed_for() != 0 && job != rules.sealed_for() && job != kAnyJob;
    return !reigns || (!sealed && rules.HasLease(LiveMembership::Now()));
  });
  if (decided && reigns) return OkStatus();
  return Misdirected(!reigns  ? "it is no longer the primary"
                     : sealed ? "it waits for etcd to record the end of a resize"
                              : "it has lost touch with etcd and with other servers");
}

bool Primary::MayBeReplaced() const {
  return membership_->Read([&](const Membership& rules) {
    return rules.reign() != reign_ || rules.LacksEtcd(LiveMembership::Now());
  });
}

Status Primary::Rearrange(const std::shared_ptr<GroupHost>& groups, const JobContext& context,
                          Job& job) {
  return RunResizeJob({context, *groups, *membership_, dial_, next_copy_, brake_}, job);
}

Status Primary::AwaitCopies(uint64_t position) {
  brake_.Wait();
  membership_->Change([&](Membership& rules) {
    if (rules.reign() == reign_) rules.NoteLogged(position);
  });
  bool reigns = false;
  const bool decided = membership_->Await(kLongestWait, [&](const Membership& rules) {
    reigns = rules.reign() == reign_;
    return !reigns || rules.copied() >= position;
  });
  if (decided && reigns) return OkStatus();
  return reigns ? Stale("waited {} s for a backup, or for etcd to drop it", kLongestWait.count())
                : Stale("the server is no longer the primary");
}

uint64_t Primary::copied() const {
  return membership_->Read(
      [&](const Membership& rules) { return rules.reign() == reign_ ? rules.copied() : 0; });
}

// One that gave way without a claim must log nothing either.
bool Primary::standing_in() const {
  return began_standing_in_ && membership_->Read([&](const Membership& rules) {
    return rules.reign() != reign_ || rules.standing_in();
  });
}

Status Primary::ClaimShare(uint64_t catalog_version) {
  if (!began_standing_in_) return OkStatus();
  membership_->Change([&](Membership& rules) {
    if (rules.reign() == reign_ && rules.standing_in()) rules.AskToClaim(catalog_version);
  });
  bool claimed = false;
  membership_->Await(kClaimTimeout, [&](const Membership& rules) {
    claimed = rules.reign() == reign_ && !rules.standing_in() && rules.has_rows();
    return claimed || rules.reign() != reign_;
  });
  return claimed ? OkStatus() : Stale("a copy of the share has returned, or etcd is down");
}

bool Primary::HasLostRows(uint64_t catalog_version) const {
  return standing_in() || membership_->Read([&](const Membership& rules) {
    return rules.share() && rules.map().shares[*rules.share()].lost_at == catalog_version;
  });
}

}  // namespace sparsekv
