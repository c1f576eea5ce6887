#include "rpc/replica/rearrangements.h"

#include "rpc/replica/placement.h"
#include "table/partition.h"

namespace sparsekv {
namespace {

using Builders = std::vector<std::vector<ServerId>>;

uint64_t SumOfTerms(const ClusterMap& map) {
  uint64_t sum = 0;
  for (const ClusterMap::Share& share : map.shares) sum += share.term;
  return sum;
}

Status CheckCopies(uint32_t copies) {
  if (copies >= 1 && copies <= kMaxCopies) return OkStatus();
  return InvalidArgument("a share may have 1 to {} copies", kMaxCopies);
}

// For each new share, the old one whose servers go on to it, if any does. Those with the most
// partitions in common are paired first, so that few rows change machines. Share 0 keeps its
// servers, since its primary has the trainers' mail.
std::vector<std::optional<uint32_t>> PairShares(uint32_t old_count, uint32_t new_count) {
  std::vector<std::tuple<int64_t, uint32_t, uint32_t>> pairs;
  for (uint32_t from = 1; from < old_count; ++from) {
    for (uint32_t to = 1; to < new_count; ++to) {
      const PartitionRange a = PartitionRange().Piece(from, old_count);
      const PartitionRange b = PartitionRange().Piece(to, new_count);
      const int64_t common = int64_t{std::min(a.end, b.end)} - std::max(a.begin, b.begin);
      if (common > 0) pairs.emplace_back(-common, from, to);
    }
  }
  std::ranges::sort(pairs);
  std::vector<std::optional<uint32_t>> sources(new_count);
  sources[0] = 0;
  for (const auto& [rank, from, to] : pairs) {
    if (!sources[to] && std::ranges::count(sources, from) == 0) sources[to] = from;
  }
  return sources;
}

// `free` must have enough servers.
Builders ChooseBuilders(const ClusterMap& map, uint32_t count, uint32_t copies,
                        std::vector<ServerId> free) {
  Builders builders(count);
  const auto sources = PairShares(map.shares.size(), count);
  for (uint32_t index = 0; index < count; ++index) {
    const std::optional<uint32_t> source = sources[index];
    if (!source) continue;
    std::vector<ServerId> members = map.shares[*source].members();
    members.insert(members.begin(), map.shares[*source].primary);
    for (const ServerId id : members) {
      if (builders[index].size() < copies && std::erase(free, id) != 0)
        builders[index].push_back(id);
    }
  }
  for (std::vector<ServerId>& share : builders) {
    while (share.size() < copies) {
      // A spare has no store of its own to make room beside.
      share.push_back(std::ranges::min(free, {}, [&](ServerId id) {
        return std::pair(Crowding(map, id, share), map.ShareOf(id).has_value());
      }));
      std::erase(free, share.back());
    }
  }
  return builders;
}

StatusOr<bool> BeginResize(ClusterMap& map, const v1::ManageRequest::Resize& request) {
  if (map.resize && map.resize->job == request.job()) return false;
  RETURN_IF_ERROR(CheckCopies(request.copies()));
  if (request.count() < 1 || request.count() > kPartitions)
    return InvalidArgument("a cluster may have 1 to {} shares", kPartitions);
  std::vector<ServerId> available;
  for (const auto& [id, server] : map.servers) {
    if (std::ranges::count(request.available(), id) != 0) available.push_back(id);
  }
  available = map.Staying(available);
  if (available.size() < size_t{request.count()} * request.copies())
    return FailedPrecondition("only {} servers are available", available.size());
  // An earlier resize that is still in the map has lost its job to this one.
  map.resize = {map.epoch, request.job(), request.copies(), SumOfTerms(map),
                ChooseBuilders(map, request.count(), request.copies(), available)};
  return true;
}

// A new primary or a builder that has restarted knows nothing of the resize, and so bars it.
StatusOr<bool> CommitResize(ClusterMap& map, uint64_t layout) {
  if (map.layout == layout) return false;
  if (!map.resize || map.resize->layout != layout || map.resize->terms != SumOfTerms(map))
    return Aborted("a primary has failed or given the resize up");
  const ClusterMap::Resize resize = *std::exchange(map.resize, std::nullopt);
  // Above every earlier term, so that no message of the old layout counts in the new.
  const uint64_t term = std::ranges::max(map.shares, {}, &ClusterMap::Share::term).term + 1;
  map.shares.clear();
  for (const std::vector<ServerId>& builders : resize.builders) {
    for (const ServerId id : builders) {
      const auto server = map.servers.find(id);
      if (server == map.servers.end() || server->second.joined > layout || server->second.replaced)
        return Aborted("a server has restarted");
      server->second.dropped.clear();
    }
    map.shares.push_back({.term = term, .primary = builders[0], .in_sync = builders});
  }
  map.layout = layout;
  map.copies = resize.copies;
  return true;
}

StatusOr<bool> Drain(ClusterMap& map, const v1::ManageRequest::Drain& request) {
  const auto found = map.servers.find(request.server());
  if (found == map.servers.end()) return NotFound("the server has left the cluster");
  ClusterMap::Server& server = found->second;
  const auto stage = static_cast<ClusterMap::Drain>(std::min(request.stage(), 2U));
  if (std::exchange(server.drain, stage) == stage) return false;
  const std::optional<uint32_t> share = map.ShareOf(request.server());
  if (stage != ClusterMap::Drain::kDue) return true;
  if (share && map.Staying(map.shares[*share].in_sync).empty())
    return FailedPrecondition("share {} has no other copy in sync", *share);
  if (!share) server.dropped = kDrained;
  return true;
}

}  // namespace

StatusOr<bool> Rearrange(ClusterMap& map, const v1::ManageRequest& request) {
  switch (request.change_case()) {
    case v1::ManageRequest::kBegin:
      return BeginResize(map, request.begin());
    case v1::ManageRequest::kCommit:
      return CommitResize(map, request.commit());
    case v1::ManageRequest::kCancel:
      if (!map.resize || map.resize->layout != request.cancel()) return false;
      map.resize.reset();
      return true;
    case v1::ManageRequest::kCopies:
      RETURN_IF_ERROR(CheckCopies(request.copies()));
      return std::exchange(map.copies, request.copies()) != request.copies();
    case v1::ManageRequest::kDrain:
      return Drain(map, request.drain());
    default:
      return false;
  }
}

}  // namespace sparsekv
