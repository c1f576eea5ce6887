// What a server knows and may do. membership_proposals.cc has the changes that it asks of the map.
#include "rpc/replica/membership.h"

namespace sparsekv {
namespace {

using std::chrono::milliseconds;

// A longer gap between ticks means that this server did not run.
constexpr milliseconds kLongestTickGap{500};
// Allows for clocks whose rates differ by a tenth.
constexpr milliseconds kLeaseWithMargin = Membership::kLease * 11 / 10;
constexpr milliseconds kStandInWish{10'000};
constexpr milliseconds kShortestRest{250};
constexpr milliseconds kLongestRest{8'000};
constexpr milliseconds kMemoryOfDrops{60'000};

}  // namespace

Membership::Membership(ServerId self, ClusterMap map, Start start, Time now, Rules rules)
    : self_(self),
      rules_(rules),
      map_(std::move(map)),
      entry_(map_.servers.at(self)),
      share_(map_.ShareOf(self)),
      ticked_at_(now),
      etcd_read_at_(now),
      rows_of_(start.rows_of),
      granted_at_(now) {
  intact_ = (start.intact || !rules_.distrust_after_reboot) && is_in_sync() && rows_of_ == share_;
  EnterTerm(now);
}

void Membership::Tick(Time now) {
  if (const Time gap = now - std::exchange(ticked_at_, now); gap > kLongestTickGap) {
    for (auto& [id, peer] : peers_) peer.useful_at = std::min(peer.useful_at + gap, now);
  }
  dropping_ |= WantsToDrop(now);
  if (asked_share_ && now > asked_at_ + kStandInWish) {
    asked_share_.reset();
    UpdatePeers(now);
  }
}

void Membership::Learn(ClusterMap map, Time now) {
  if (map.id != map_.id || map.epoch <= map_.epoch) return;
  const std::optional<uint32_t> old_share = share_;
  const uint64_t old_term = term();
  const bool was_in_sync = is_in_sync();
  const bool was_standing_in = standing_in();
  const ServerId old_primary = share_ && !is_primary() ? own().primary : 0;
  std::string complaint = old_primary != 0 && intact_ ? Complaint(old_primary, now) : "";
  const bool was_stand_in = share_ && own().stand_in == self_;
  const bool resized = map.layout != map_.layout;
  dropping_ = false;
  map_ = std::move(map);
  share_ = is_superseded() ? std::nullopt : map_.ShareOf(self_);
  if (!map_.resize || map_.resize->job != sealed_for_) sealed_for_ = 0;
  if (resized) return EnterLayout(now);
  if (!was_stand_in) stand_in_since_ = now;

  const bool moved = share_ != old_share;
  if (moved) surplus_ = map_.servers.contains(self_) && map_.servers.at(self_).dropped == kSurplus;
  if (moved || (was_in_sync && !is_in_sync())) {
    intact_ = false;
    intact_at_.reset();
  }
  if (moved && old_share) {
    const bool again = rest_ != Time() && now < dropped_at_ + kMemoryOfDrops;
    rest_ = again ? std::min<Time>(2 * rest_, kLongestRest) : kShortestRest;
    dropped_at_ = now;
  }
  if (share_ && share_ != rows_of_ && reign_ == 0) open_ = false;
  if (reign_ != 0) {
    const bool claimed = was_standing_in && !moved && is_primary() && own().stand_in == 0;
    const bool stays =
        !moved && term() == old_term && (was_standing_in ? standing_in() : is_primary());
    intact_ |= claimed;
    if (!claimed && !stays) NoteClosed();
  }
  if (moved || term() != old_term) EnterTerm(now);
  UpdatePeers(now);
  // The one that this server has replaced need not stay silent all over again.
  if (is_primary() && peers_.contains(old_primary))
    peers_[old_primary].unfit = std::move(complaint);
  InferIntact();
  Advance();
}

bool Membership::is_superseded() const {
  const auto own = map_.servers.find(self_);
  return own != map_.servers.end() && own->second.joined != entry_.joined;
}

// Every primary of the old layout was sealed, so there is no lease to wait out.
void Membership::EnterLayout(Time now) {
  NoteDiscarding();
  switching_ = true;
  asked_share_.reset();
  granted_at_ = now - kLeaseWithMargin;
  EnterTerm(now);
}

void Membership::NoteSwitched(uint64_t layout, std::optional<uint32_t> built, uint64_t end) {
  if (layout != map_.layout) return;
  switching_ = false;
  end_ = 0;
  if (!built) return;
  // The share has acknowledged nothing without this copy, unless it has dropped it.
  intact_ = is_in_sync();
  NoteOpened(*built, end);
}

bool Membership::BeginResizeJob(uint64_t job) {
  if (resize_job_ == 0) resize_job_ = job;
  return resize_job_ == job;
}

bool Membership::Seal() {
  if (reign_ == 0 || !map_.resize || map_.resize->job != resize_job_) return false;
  sealed_for_ = resize_job_;
  return true;
}

std::vector<ServerId> Membership::Witnesses() const {
  std::vector<ServerId> witnesses;
  if (!is_primary()) return witnesses;
  const std::vector<ServerId> members = own().members();
  for (const auto& [id, server] : map_.servers) {
    if (!Contains(members, id) && !server.replaced && server.dropped.empty())
      witnesses.push_back(id);
  }
  return witnesses;
}

void Membership::NoteWitness(const ClusterMap& its_map, Time asked_at) {
  if (share_ && its_map.epoch > map_.epoch &&
      (its_map.layout != map_.layout || its_map.shares[*share_].term != term() ||
       its_map.shares[*share_].stand_in != own().stand_in))
    challenged_in_ = std::max(challenged_in_, its_map.epoch);
  witnessed_at_ = asked_at;
}

// If no witness was alive while etcd was, nothing can tell isolation from an outage of etcd. A
// share that has all of its copies then goes on, since no server has failed.
bool Membership::IsIsolated(Time now) const {
  if (map_.epoch < challenged_in_) return true;
  if (now < std::max(etcd_read_at_, witnessed_at_.value_or(etcd_read_at_)) + kIsolation)
    return false;
  const bool had_witness = witnessed_at_ && *witnessed_at_ + kIsolation > etcd_read_at_;
  return had_witness || (share_ && own().in_sync.size() < map_.copies);
}

bool Membership::IsEagerForPings(Time now) const {
  return is_primary() && open_ && std::ranges::any_of(peers_, [&](const auto& entry) {
           return Awaits(entry.first) && entry.second.lease_end <= now;
         });
}

void Membership::EnterTerm(Time now) {
  peers_.clear();
  intact_at_.reset();
  appended_in_term_ = false;
  UpdatePeers(now);
}

std::vector<ServerId> Membership::PeersToPing() const {
  const std::optional<uint32_t> watched = share_ ? share_ : asked_share_;
  std::vector<ServerId> peers = watched ? map_.shares[*watched].members() : std::vector<ServerId>();
  std::erase(peers, self_);
  return peers;
}

void Membership::UpdatePeers(Time now) {
  const std::vector<ServerId> wanted = PeersToPing();
  std::erase_if(peers_, [&](const auto& entry) { return !Contains(wanted, entry.first); });
  for (const ServerId id : wanted) {
    const std::string& address = map_.servers.at(id).address;
    Peer& peer = peers_.try_emplace(id, Peer{address, now}).first->second;
    if (std::exchange(peer.address, address) != address) peer.gone = false;
  }
}

void Membership::AskToStandIn(uint32_t share, Time now) {
  if (share >= map_.shares.size() || (share_ && share_ != share)) return;
  asked_share_ = share;
  asked_at_ = now;
  UpdatePeers(now);
}

ServerReport Membership::Report() const {
  ServerReport report{self_, map_.epoch, share_};
  // The end of the log is final for an older term only once no append is under way.
  report.term = switching_ ? 0 : std::min(term(), appending_term_.value_or(UINT64_MAX));
  report.standing_in = standing_in();
  report.stage = !open_ || report.standing_in ? Stage::kClosed
                 : reign_ != 0                ? Stage::kServing
                                              : Stage::kOpen;
  report.rows_of = rows_of_;
  report.end = end_;
  report.intact = intact_;
  report.lagging = lagging_;
  for (const auto& [id, peer] : peers_) {
    if (reign_ != 0 && Awaits(id)) report.awaited.push_back(id);
  }
  return report;
}

bool Membership::Follows(ServerId primary, uint64_t term) const {
  if (!rules_.refuse_older_terms && term < this->term()) return true;
  return share_ && reign_ == 0 && own().primary == primary && own().term == term;
}

ServerReport Membership::Answer(const ServerReport& ping, Time now) {
  Hear(ping, now);
  ServerReport reply = Report();
  reply.grants_lease = ping.share == share_ && Follows(ping.id, ping.term);
  if (reply.grants_lease) granted_at_ = now;
  return reply;
}

void Membership::Hear(const ServerReport& report, Time now) {
  const auto found = peers_.find(report.id);
  if (found == peers_.end()) return;
  Peer& peer = found->second;
  peer.report = report;
  peer.reported_at = now;
  peer.gone = false;
  if (!share_ || report.share != share_ || report.term < term()) return;
  // A copy that is ahead of a new primary must take over from it.
  const bool holds_us_up = is_primary() && reign_ == 0 && report.end > end_;
  const bool in_sync = Contains(own().in_sync, report.id);
  if (!in_sync || (report.stage != Stage::kClosed && !holds_us_up)) peer.useful_at = now;
  InferIntact();
}

void Membership::NoteReply(const ServerReport& reply, Time sent_at, Time now) {
  Hear(reply, now);
  const auto found = peers_.find(reply.id);
  if (found == peers_.end() || !share_ || reply.share != share_) return;
  if (reply.grants_lease && (reply.term == term() || !rules_.refuse_older_terms))
    found->second.lease_end = std::max(found->second.lease_end, sent_at + kLease);
  // Whatever an earlier run of this server acknowledged was in the primary's log when it replied.
  // From then on, the primary acknowledges nothing that this run lacks.
  if (reply.id == own().primary && reply.term == term() && Contains(reply.awaited, self_) &&
      !intact_at_)
    intact_at_ = reply.end;
  InferIntact();
}

void Membership::NoteGone(ServerId peer) {
  if (const auto found = peers_.find(peer); found != peers_.end()) found->second.gone = true;
}

const ServerReport* Membership::OpenReport(ServerId peer) const {
  const std::optional<ServerReport>& report = peers_.at(peer).report;
  const bool counts = report && report->share == share_ && report->term == term() &&
                      report->stage != Stage::kClosed;
  return counts ? &*report : nullptr;
}

// The logs of the copies in sync are all starts of one log, so the longer contains the shorter.
void Membership::InferIntact() {
  if (!open_ || !share_ || intact_) return;
  intact_ = intact_at_ && end_ >= *intact_at_;
  if (!is_primary() || reign_ != 0) return;
  bool has_longest = true;
  for (const ServerId other : own().in_sync) {
    if (other == self_) continue;
    const ServerReport* report = OpenReport(other);
    const bool contained = report != nullptr && report->end <= end_;
    has_longest &= contained;
    intact_ |= contained && report->intact;
  }
  intact_ |= has_longest;
}

std::optional<uint32_t> Membership::ShareToOpen() const {
  return open_ || switching_ ? std::nullopt : share_;
}

bool Membership::MayStartBlank() const {
  return share_ && (own().stand_in == self_ || (is_in_sync() && own().term == 0));
}

void Membership::NoteOpened(uint32_t share, uint64_t end, bool has_rows) {
  if (switching_) return;
  if (has_rows) rows_of_ = share;
  open_ = has_rows ? !share_ || share_ == share : share_ == share && own().stand_in == self_;
  // The log has lost its end, as it does if it is damaged.
  if (end < end_) intact_ = false;
  synced_ = end_ = end;
  InferIntact();
}

void Membership::NoteSynced(uint64_t position) {
  synced_ = position;
  Advance();
}

void Membership::NoteClosed() {
  open_ = lagging_ = false;
  claim_at_.reset();
  reign_ = 0;
}

void Membership::NoteDiscarding() {
  NoteClosed();
  intact_ = false;
  intact_at_.reset();
  rows_of_.reset();
  synced_ = end_ = 0;
}

bool Membership::BeginAppend(ServerId primary, uint64_t term) {
  if (!open_ || reign_ != 0 || !Follows(primary, term)) return false;
  appending_term_ = term;
  appended_in_term_ = true;
  return true;
}

void Membership::EndAppend(uint64_t end) {
  appending_term_.reset();
  end_ = end;
  InferIntact();
}

bool Membership::MayBegin(Time now) const {
  if (!open_ || !share_ || reign_ != 0 || appending_term_) return false;
  if (own().stand_in == self_) return true;
  if (!is_primary() || !intact_) return false;
  if (rules_.wait_out_lease && now < granted_at_ + kLeaseWithMargin && term() > 1) return false;
  return std::ranges::all_of(own().in_sync, [&](ServerId id) {
    return id == self_ || (OpenReport(id) != nullptr && OpenReport(id)->end <= end_);
  });
}

void Membership::Begin() {
  reign_ = ++reigns_;
  end_at_begin_ = end_;
  copied_ = 0;
  Advance();
}

std::vector<ServerId> Membership::Followers() const {
  return reign_ == 0 || standing_in() ? std::vector<ServerId>() : PeersToPing();
}

bool Membership::Awaits(ServerId follower) const {
  const auto found = peers_.find(follower);
  if (found == peers_.end() || !share_ || standing_in()) return false;
  const Peer& peer = found->second;
  if (!rules_.record_removal_first && !peer.unfit.empty()) return false;
  return Contains(own().in_sync, follower) || peer.admitting;
}

void Membership::NoteLogged(uint64_t end) {
  end_ = std::max(end_, end);
  Advance();
}

void Membership::NoteCopied(ServerId follower, uint64_t position) {
  if (const auto found = peers_.find(follower); found != peers_.end())
    found->second.copied = position;
  Advance();
}

void Membership::NoteCaughtUp(ServerId follower) {
  // It stays awaited until a map says otherwise, since etcd may take a change and lose the reply.
  if (const auto found = peers_.find(follower); found != peers_.end())
    found->second.admitting = true;
}

void Membership::NoteUnfit(ServerId follower, std::string why) {
  if (const auto found = peers_.find(follower); found != peers_.end())
    found->second.unfit = std::move(why);
  Advance();
}

void Membership::Advance() {
  if (reign_ == 0) return;
  uint64_t least = dropping_ && rules_.sync_before_dropping ? std::min(end_, synced_) : end_;
  for (const auto& [id, peer] : peers_) {
    const bool counts = rules_.await_before_admitting || Contains(own().in_sync, id);
    if (Awaits(id) && counts) least = std::min(least, peer.copied);
  }
  copied_ = std::max(copied_, least);
}

uint64_t Membership::FollowersLag() const {
  uint64_t least = end_;
  for (const ServerId id : Followers()) least = std::min(least, peers_.at(id).copied);
  return end_ - least;
}

bool Membership::IsReady() const {
  if (share_) return open_ && is_in_sync() && intact_ && (!is_primary() || reign_ != 0);
  // Its place may have gone to a server that is still catching up, or it is about to take one.
  return std::ranges::all_of(
      map_.shares, [&](const Share& share) { return share.in_sync.size() >= map_.copies; });
}

bool Membership::HasLease(Time now) const {
  return reign_ != 0 && copied_ >= end_at_begin_ && !IsIsolated(now) &&
         std::ranges::all_of(peers_, [&](const auto& entry) {
           return now < entry.second.lease_end || !Awaits(entry.first);
         });
}

}  // namespace sparsekv
