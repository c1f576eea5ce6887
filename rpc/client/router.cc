#include "rpc/client/router.h"

#include "base/hash.h"
#include "base/interrupt.h"
#include "engine/request/requests.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// Even without trouble, the client must hear of new backups before it needs them.
constexpr milliseconds kRefreshInterval{250};
constexpr milliseconds kLocateTimeout{250};
constexpr milliseconds kSurveyTimeout{1000};
constexpr size_t kMostBackupsAsked = 4;
// Copies that are merely down get this long to come back, or half of the client's timeout.
constexpr milliseconds kGraceBeforeStandIn{10'000};

bool WillServe(const ClusterMap& map, uint32_t index, const Reports& reports) {
  const ClusterMap::Share& share = map.shares[index];
  if (share.stand_in != 0 && reports.at(share.stand_in).ok()) return true;
  if (share.in_sync.empty()) return !map.adopted;
  const auto is_there = [&](ServerId id) {
    const StatusOr<ServerReport>& report = reports.at(id);
    return report.ok() && report->problem.empty() && (report->rows_of == index || share.term == 0);
  };
  return std::ranges::all_of(share.in_sync, is_there) ||
         std::ranges::any_of(share.in_sync,
                             [&](ServerId id) { return is_there(id) && reports.at(id)->intact; });
}

// Prefers the server that has most of the share's rows. Returns 0 if none is free.
ServerId ChooseStandIn(const ClusterMap& map, uint32_t index, const Reports& reports) {
  std::optional<std::tuple<bool, uint64_t, ServerId>> best;
  for (const auto& [id, server] : map.servers) {
    const StatusOr<ServerReport>& report = reports.at(id);
    if (!report.ok() || map.ShareOf(id).value_or(index) != index) continue;
    const bool has_rows = report->rows_of == index;
    if (has_rows && !report->problem.empty()) continue;
    best = std::max(best, std::optional(std::tuple(has_rows, has_rows ? report->end : 0, id)));
  }
  return best ? std::get<2>(*best) : 0;
}

}  // namespace

Router::Router(ClusterMap map, std::vector<std::string> seeds, Dialer dial, Connections& shares)
    : seeds_(std::move(seeds)),
      dial_(std::move(dial)),
      shares_(shares),
      map_(std::move(map)),
      turn_(RandomId() >> 1) {
  const MutexLock lock(mutex_);
  for (uint32_t index = 0; index < map_.shares.size(); ++index) {
    Connection& share = *shares.emplace_back(dial_(seeds_[0]));
    share.SetIdentity(index, map_.shares.size());
    share.FollowPrimary([this, index] {
      const MutexLock trouble_lock(mutex_);
      if (troubled_.insert(index).second) refresher_->Wake();
    });
  }
  PointConnections();
  refresher_.emplace(kRefreshInterval, [this] { Refresh(); });
}

ClusterMap Router::map() const {
  const MutexLock lock(mutex_);
  return map_;
}

void Router::Learn(const ClusterMap& map) {
  const MutexLock lock(mutex_);
  if (map.epoch <= map_.epoch) return;
  if (std::exchange(map_, map).layout == map.layout && !resized()) return PointConnections();
  for (const std::unique_ptr<Connection>& share : shares_) share->resized = true;
}

// A share without a server keeps its address, where calls are refused and so retried.
void Router::PointConnections() {
  for (uint32_t index = 0; index < shares_.size(); ++index) {
    const ClusterMap::Share& share = map_.shares[index];
    const ServerId contact = share.contact();
    const bool is_erased = share.stand_in == 0 && map_.IsErased(index);
    shares_[index]->MoveTo(
        contact != 0 ? map_.servers.at(contact).address : shares_[index]->address(),
        {is_erased ? absl::StatusCode::kDataLoss : absl::StatusCode::kUnavailable,
         map_.DescribeOutage(index)});
  }
}

void Router::Refresh() {
  if (retired_) return others_.clear();
  MutexLock lock(mutex_);
  std::set<uint32_t> troubled = std::exchange(troubled_, {});
  lock.unlock();
  const ClusterMap known = map();
  // Only the map still matters then, and any server can give it.
  const bool has_shares = !resized();
  if (!has_shares) troubled.clear();
  const auto ask = [&](Connection& server) {
    const StatusOr<Located> located = Locate(server, known, kLocateTimeout);
    if (located.ok() && located->newer_map) Learn(*located->newer_map);
    return located;
  };
  ++turn_;
  if (troubled.empty() && has_shares) {
    const uint32_t index = turn_ % shares_.size();
    if (ask(*shares_[index]).ok()) return others_.clear();
    troubled.insert(index);
  }

  // A share's other copies know first. Should they all be gone, any server or seed may be left.
  std::vector<std::string> addresses;
  for (const uint32_t index : troubled) {
    for (const ServerId id : known.shares[index].in_sync) {
      if (id != known.shares[index].contact() && addresses.size() < kMostBackupsAsked)
        addresses.push_back(known.servers.at(id).address);
    }
  }
  const size_t backups = addresses.size();
  const size_t any = turn_ % (known.servers.size() + seeds_.size());
  addresses.push_back(any < seeds_.size()
                          ? seeds_[any]
                          : std::next(known.servers.begin(), any - seeds_.size())->second.address);
  if (others_.size() > 4 * kMostBackupsAsked) others_.clear();
  bool backup_answered = false;
  for (size_t i = 0; i < addresses.size() && (i < backups || !backup_answered); ++i) {
    std::unique_ptr<Connection>& server = others_[addresses[i]];
    if (!server) server = dial_(addresses[i]);
    const StatusOr<Located> located = ask(*server);
    if (located.ok() && located->newer_map) return;
    backup_answered |=
        located.ok() && located->report.share && troubled.contains(*located->report.share);
  }
}

Status Router::FindStandIns(milliseconds timeout) {
  const Clock::time_point began = Clock::now();
  for (;;) {
    ClusterMap now = map();
    const Reports reports = Survey(now, dial_, std::min(timeout, kSurveyTimeout));
    Learn(now);
    if (resized()) return Stale("the cluster was resized");
    Status lost;
    for (uint32_t index = 0; index < now.shares.size(); ++index) {
      if (WillServe(now, index, reports)) continue;
      const ServerId chosen = ChooseStandIn(now, index, reports);
      lost.Update(Unavailable(
          "share {} has no copy in sync left, and {}", index,
          chosen != 0 ? "no server could take its place; check that etcd is up"
                      : "no server is free to take its place; start one on an empty directory"));
      const bool is_due =
          now.IsErased(index) || Clock::now() > began + std::min(timeout / 2, kGraceBeforeStandIn);
      if (chosen != 0 && is_due)
        Locate(*dial_(now.servers.at(chosen).address), now, kSurveyTimeout, index).IgnoreError();
    }
    if (lost.ok() || Clock::now() > began + timeout + kGraceBeforeStandIn / 2) return lost;
    RETURN_IF_ERROR(CheckInterrupt());
    std::this_thread::sleep_for(kInterruptInterval);
  }
}

}  // namespace sparsekv
