// The changes that a server asks of the map. A wrong suspicion here costs a needless change, and
// never a write: membership.cc has the rules that keep those.
#include "rpc/replica/membership.h"

namespace sparsekv {
namespace {

// By then, a primary that is alive has removed the stand-in from the map if it reaches etcd, and
// has stopped answering if it is isolated. The margin lets its witnesses read the map.
constexpr std::chrono::milliseconds kWaitBeforeClaim =
    Membership::kIsolation + std::chrono::milliseconds(2000);

}  // namespace

std::string Membership::Complaint(ServerId id, Time now) const {
  const Peer& peer = peers_.at(id);
  if (map_.servers.at(id).drain == ClusterMap::Drain::kDue) return std::string(kDrained);
  if (!peer.unfit.empty()) return peer.unfit;
  if (peer.gone) return "it has stopped";
  const std::optional<ServerReport>& report = peer.report;
  if (report && report->term >= term() && report->stage == Stage::kClosed && share_ &&
      Contains(own().in_sync, id) && peer.reported_at > peer.useful_at)
    return report->problem.empty() ? "its store was not open" : report->problem;
  if (now <= peer.useful_at + kSilence) return "";
  return fmt::format("it was silent for {} s", std::chrono::duration<double>(kSilence).count());
}

bool Membership::ShouldTakeOver(Time now) const {
  if (!open_ || (rules_.promote_only_in_sync && !is_in_sync())) return false;
  const ServerId primary = own().primary;
  if (primary != 0 && Complaint(primary, now).empty()) {
    const ServerReport* report = OpenReport(primary);
    return report != nullptr && report->stage == Stage::kOpen && report->end < end_ &&
           !appended_in_term_ && is_in_sync();
  }
  if (intact_ || !is_in_sync()) return true;
  // After every copy has rebooted, the longest log wins.
  return std::ranges::all_of(own().in_sync, [&](ServerId id) {
    if (id == self_) return true;
    const ServerReport* report = OpenReport(id);
    return report != nullptr && Complaint(id, now).empty() && !report->intact &&
           report->end <= end_;
  });
}

std::optional<bool> Membership::IsLost(uint32_t index, Time now) const {
  const Share& share = map_.shares[index];
  if (share.in_sync.empty()) return map_.adopted;
  bool some_absent = false;
  bool some_unheard = false;
  for (const ServerId id : share.in_sync) {
    if (id == self_) {
      if (intact_) return false;
      some_absent |= rows_of_ != index;
      continue;
    }
    const Peer& peer = peers_.at(id);
    const std::optional<ServerReport>& report = peer.report;
    if (peer.gone || now > (report ? peer.reported_at : peer.useful_at) + kSilence ||
        (report && (report->rows_of != index || !report->problem.empty()))) {
      some_absent = true;
    } else if (!report) {
      some_unheard = true;
    } else if (report->intact) {
      return false;
    }
  }
  return some_unheard ? std::nullopt : std::optional(some_absent);
}

bool Membership::WantsToDrop(Time now) const {
  // Without an intact log, the missing copy may be the only one that has some write.
  if (!is_primary() || !open_ || !intact_) return false;
  return map_.Staying(own().in_sync).size() > map_.copies ||
         std::ranges::any_of(own().in_sync, [&](ServerId id) {
           return id != self_ && !Complaint(id, now).empty();
         });
}

bool Membership::ProposeAsPrimary(ClusterMap& next, Time now) const {
  if (!open_ || !intact_) return false;
  const uint64_t acknowledged = reign_ != 0 ? std::max(copied_, end_at_begin_) : end_;
  const bool is_synced = synced_ >= acknowledged && !appending_term_;
  const bool may_drop = dropping_ && (is_synced || !rules_.sync_before_dropping);
  Share& share = next.shares[*share_];
  // Even a change that drops nobody ends dropping_.
  bool changed = std::exchange(share.stand_in, 0) != 0 || may_drop;
  for (const auto& [id, peer] : peers_) {
    const bool is_syncing = Contains(share.syncing, id);
    const ServerReport* report = OpenReport(id);
    if (std::string why = Complaint(id, now); !why.empty()) {
      if (!is_syncing && !may_drop) continue;
      Drop(next, *share_, id, std::move(why));
      changed = true;
    } else if (is_syncing && reign_ != 0 && peer.admitting && peer.copied >= copied_ &&
               report != nullptr && report->intact && !report->lagging) {
      std::erase(share.syncing, id);
      share.in_sync.push_back(id);
      next.servers.at(id).dropped.clear();
      changed = true;
    }
  }
  if (may_drop && next.Staying(share.in_sync).size() > next.copies)
    Drop(next, *share_, MostRedundant(next, share), std::string(kSurplus));
  return changed;
}

bool Membership::ProposeAsStandIn(ClusterMap& next, Time now) const {
  Share& share = next.shares[*share_];
  share.stand_in = 0;
  const std::optional<bool> is_lost = IsLost(*share_, now);
  if (is_lost == false) return true;
  if (!is_lost || !claim_at_) return false;
  if (!map_.IsErased(*share_) && now < stand_in_since_ + kWaitBeforeClaim) return false;
  const std::vector<ServerId> former = share.members();
  share = {.term = share.term + 1, .primary = self_, .in_sync = {self_}, .lost_at = claim_at_};
  for (const ServerId id : former) {
    if (id != self_) Drop(next, *share_, id, "the share went on without its rows");
  }
  return true;
}

bool Membership::ProposeAsSpare(ClusterMap& next, Time now) const {
  if (now < dropped_at_ + rest_) return false;
  const auto [entry, was_forgotten] = next.servers.try_emplace(self_, entry_);
  if (entry->second.drain != ClusterMap::Drain::kNone) return false;
  if (!asked_share_ && TakePlace(next, self_, rows_of_)) return true;
  return was_forgotten || !std::exchange(entry->second.dropped, "").empty();
}

std::optional<ClusterMap> Membership::Propose(Time now) const {
  if (is_superseded() || switching_) return std::nullopt;
  ClusterMap next = map_;
  ++next.epoch;
  bool changed = true;
  if (is_primary() && map_.resize && map_.resize->job != resize_job_) {
    next.resize.reset();
  } else if (share_ && own().stand_in == self_) {
    changed = ProposeAsStandIn(next, now);
  } else if (asked_share_ && share_.value_or(*asked_share_) == *asked_share_ &&
             IsLost(*asked_share_, now) == true) {
    next.servers.try_emplace(self_, entry_);
    next.shares[*asked_share_].stand_in = self_;
  } else if (!share_) {
    changed = ProposeAsSpare(next, now);
  } else if (is_primary()) {
    changed = ProposeAsPrimary(next, now);
  } else if (ShouldTakeOver(now)) {
    Share& share = next.shares[*share_];
    ++share.term;
    share.primary = self_;
    share.stand_in = 0;
    // Only without Rules::promote_only_in_sync can this server be syncing.
    if (std::erase(share.syncing, self_) != 0) share.in_sync = {self_};
  } else {
    changed = false;
  }
  return changed ? std::optional(std::move(next)) : std::nullopt;
}

}  // namespace sparsekv
