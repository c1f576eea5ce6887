#include "rpc/replica/placement.h"

#include <tuple>

#include "rpc/wire/addresses.h"

namespace sparsekv {
namespace {

// etcd takes values of up to 1.5 MiB.
constexpr size_t kMaxServers = 6000;
// How many servers that were dropped, and have not come back, stay in the map for `status`.
constexpr size_t kMaxFormerServers = 64;
// Two copies on one host are worse than any number in one zone.
constexpr int kSameHostCost = kMaxCopies * kMaxCopies;

int CostOfPair(const ClusterMap::Server& a, const ClusterMap::Server& b) {
  return (HostOf(a.address) == HostOf(b.address) ? kSameHostCost : 0) +
         (!a.zone.empty() && a.zone == b.zone ? 1 : 0);
}

bool WouldSpreadBetter(const ClusterMap& map, ServerId id, ClusterMap::Share share) {
  if (share.primary == 0 || !share.syncing.empty() || share.in_sync.size() != map.copies)
    return false;
  share.in_sync.push_back(id);
  return Crowding(map, MostRedundant(map, share), share.in_sync) > Crowding(map, id, share.in_sync);
}

void ForgetFormerServers(ClusterMap& map) {
  std::vector<std::pair<uint64_t, ServerId>> former;
  std::erase_if(map.servers, [&](const auto& entry) {
    const auto& [id, server] = entry;
    if ((!server.replaced && server.dropped.empty()) || map.ShareOf(id)) return false;
    if (!server.replaced) former.emplace_back(server.joined, id);
    return server.replaced;
  });
  std::ranges::sort(former, std::greater());
  for (size_t i = kMaxFormerServers; i < former.size(); ++i) map.servers.erase(former[i].second);
}

}  // namespace

int Crowding(const ClusterMap& map, ServerId id, const std::vector<ServerId>& others) {
  int cost = 0;
  for (const ServerId other : others)
    cost += other == id ? 0 : CostOfPair(map.servers.at(id), map.servers.at(other));
  return cost;
}

Status Register(ClusterMap& map, ServerId id, ClusterMap::Server server, bool is_blank) {
  for (auto& [other_id, other] : map.servers)
    other.replaced |= other.address == server.address && (is_blank || !map.ShareOf(other_id));
  for (ClusterMap::Share& share : map.shares) {
    if (share.primary == id) share.primary = 0;
    if (share.stand_in == id) share.stand_in = 0;
  }
  map.servers[id] = std::move(server);
  ForgetFormerServers(map);
  if (map.servers.size() <= kMaxServers) return OkStatus();
  return ResourceExhausted("a cluster may have {} servers at most", kMaxServers);
}

Status Adopt(ClusterMap& map, ServerId id, uint32_t share) {
  ClusterMap::Share& wanted = map.shares[share];
  if (Contains(wanted.in_sync, id)) return OkStatus();
  if (wanted.contact() != 0) {
    return FailedPrecondition(
        "this directory has the rows of share {}, and the cluster has given that share to {}. To "
        "adopt a cluster's directories, choose a new --cluster name, and start one of them first",
        share, map.servers.at(wanted.contact()).address);
  }
  wanted.in_sync = {id};
  return OkStatus();
}

bool TakePlace(ClusterMap& map, ServerId id, std::optional<uint32_t> rows_of) {
  std::map<std::string_view, int> servers_by_host;
  for (const auto& [other, server] : map.servers) ++servers_by_host[HostOf(server.address)];

  // Shares without a server come first, and then the one whose rows need only catching up. The last
  // field prefers the neighbours of whose host few servers have come so far. More are likely to,
  // and those should find other places.
  using Rank = std::tuple<bool, bool, size_t, int, int>;
  std::optional<std::pair<Rank, uint32_t>> best;
  for (uint32_t index = 0; index < map.shares.size(); ++index) {
    const ClusterMap::Share& share = map.shares[index];
    const std::vector<ServerId> members = map.Staying(share.members());
    const bool is_vacant = share.members().empty();
    if (share.stand_in != 0 || (is_vacant && map.adopted)) continue;
    if (members.size() >= map.copies && !WouldSpreadBetter(map, id, share)) continue;
    int known_neighbours = 0;
    for (const ServerId member : members)
      known_neighbours += servers_by_host[HostOf(map.servers.at(member).address)];
    const Rank rank{!is_vacant, index != rows_of || members.size() >= map.copies, members.size(),
                    Crowding(map, id, members), known_neighbours};
    if (!best || rank < best->first) best.emplace(rank, index);
  }
  if (!best) return false;
  ClusterMap::Share& share = map.shares[best->second];
  (share.in_sync.empty() ? share.in_sync : share.syncing).push_back(id);
  return true;
}

ServerId MostRedundant(const ClusterMap& map, const ClusterMap::Share& share) {
  return std::ranges::max(share.in_sync, {}, [&](ServerId id) {
    return id == share.primary ? -1 : Crowding(map, id, share.in_sync);
  });
}

void Drop(ClusterMap& map, uint32_t share, ServerId id, std::string why) {
  std::erase(map.shares[share].in_sync, id);
  std::erase(map.shares[share].syncing, id);
  if (const auto entry = map.servers.find(id); entry != map.servers.end())
    entry->second.dropped = std::move(why);
  ForgetFormerServers(map);
}

}  // namespace sparsekv
