#include "rpc/wire/cluster_map.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "base/json.h"
#include "rpc/wire/addresses.h"
#include "table/partition.h"

namespace sparsekv {
namespace {

constexpr FileFormat kMapFormat{"sparsekv-map", 1};

Json EncodeIds(const std::vector<ServerId>& ids) {
  Json json = Json::array();
  for (const ServerId id : ids) json.push_back(Hex(id));
  return json;
}

std::vector<ServerId> DecodeIds(const Json& json) {
  std::vector<ServerId> ids;
  for (const Json& id : json) ids.push_back(FromHex(id));
  return ids;
}

Json EncodeShare(std::optional<uint32_t> share) { return share ? Json(*share) : Json(); }

std::optional<uint32_t> DecodeShare(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(json.get<uint32_t>());
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The code that uses a map relies on these.
Status CheckMap(const ClusterMap& map) {
  if (map.shares.empty() || map.shares.size() > kPartitions || map.copies == 0)
    return DataLoss("it has {} shares of {} copies", map.shares.size(), map.copies);
  for (const auto& [id, server] : map.servers) RETURN_IF_ERROR(CheckAddress(server.address));
  if (map.resize && (map.resize->builders.empty() || map.resize->builders.size() > kPartitions ||
                     std::ranges::any_of(map.resize->builders, &std::vector<ServerId>::empty)))
    return DataLoss("its resize lacks servers");
  for (const ClusterMap::Share& share : map.shares) {
    std::vector<ServerId> named = share.members();
    if (share.contact() != 0) named.push_back(share.contact());
    const auto is_known = [&](ServerId id) { return map.servers.contains(id); };
    if (!std::ranges::all_of(named, is_known) ||
        (share.primary != 0 && !Contains(share.in_sync, share.primary)))
      return DataLoss("a share names a server that it should not");
  }
  return OkStatus();
}

}  // namespace

std::vector<ServerId> ClusterMap::Share::members() const {
  std::vector<ServerId> all = in_sync;
  all.insert(all.end(), syncing.begin(), syncing.end());
  return all;
}

// A primary that restarts gives up its role, and may be recovering.
ServerId ClusterMap::Share::contact() const {
  return stand_in != 0 ? stand_in : primary != 0 || in_sync.empty() ? primary : in_sync[0];
}

std::optional<uint32_t> ClusterMap::ShareOf(ServerId server) const {
  for (uint32_t index = 0; index < shares.size(); ++index) {
    const Share& share = shares[index];
    if (Contains(share.in_sync, server) || Contains(share.syncing, server) ||
        share.stand_in == server)
      return index;
  }
  return std::nullopt;
}

std::optional<uint32_t> ClusterMap::Resize::ShareOf(ServerId builder) const {
  for (uint32_t index = 0; index < builders.size(); ++index) {
    if (Contains(builders[index], builder)) return index;
  }
  return std::nullopt;
}

std::vector<ServerId> ClusterMap::Staying(std::vector<ServerId> some) const {
  std::erase_if(some, [&](ServerId each) { return servers.at(each).drain != Drain::kNone; });
  return some;
}

bool ClusterMap::IsErased(uint32_t share) const {
  const std::vector<ServerId>& in_sync = shares[share].in_sync;
  return !in_sync.empty() &&
         std::ranges::all_of(in_sync, [&](ServerId each) { return servers.at(each).replaced; });
}

std::string ClusterMap::DescribeOutage(uint32_t share) const {
  if (shares[share].in_sync.empty()) {
    return fmt::format("share {} of {} has no server yet; start {}", share, shares.size(),
                       adopted ? "one on that share's directory" : "more servers");
  }
  std::vector<std::string> addresses;
  for (const ServerId each : shares[share].in_sync) addresses.push_back(servers.at(each).address);
  return fmt::format(
      "share {} has no primary that answers. Its only copies in sync {} {}{}. Check those servers "
      "and etcd, or load a save with load_all, or call accept_loss to go on without their rows",
      share, IsErased(share) ? "were at" : "are at", fmt::join(addresses, " and "),
      IsErased(share) ? ", where servers came back without their data directories" : "");
}

std::string ClusterMap::Encode() const {
  Json json{{"format", kMapFormat.name},
            {"version", kMapFormat.version},
            {"id", Hex(id)},
            {"name", name},
            {"epoch", epoch},
            {"copies", copies},
            {"vector_target", vector_target},
            {"adopted", adopted},
            {"layout", layout},
            {"shares", Json::array()},
            {"servers", Json::object()}};
  for (const Share& share : shares) {
    json["shares"].push_back({{"term", share.term},
                              {"primary", Hex(share.primary)},
                              {"in_sync", EncodeIds(share.in_sync)},
                              {"syncing", EncodeIds(share.syncing)},
                              {"stand_in", Hex(share.stand_in)}});
    if (share.lost_at) json["shares"].back()["lost_at"] = *share.lost_at;
  }
  for (const auto& [server_id, server] : servers) {
    json["servers"][Hex(server_id)] = {
        {"address", server.address}, {"zone", server.zone},
        {"joined", server.joined},   {"replaced", server.replaced},
        {"dropped", server.dropped}, {"drain", static_cast<int>(server.drain)}};
  }
  if (resize) {
    Json builders = Json::array();
    for (const std::vector<ServerId>& ids : resize->builders) builders.push_back(EncodeIds(ids));
    json["resize"] = {{"layout", resize->layout},
                      {"job", Hex(resize->job)},
                      {"copies", resize->copies},
                      {"terms", resize->terms},
                      {"builders", std::move(builders)}};
  }
  return Dump(json);
}

StatusOr<ClusterMap> ClusterMap::Decode(std::string_view text) {
  ClusterMap map;
  const Status decoded = CatchBadJson([&]() -> Status {
    ASSIGN_OR_RETURN(const Json json, ParseJson(text));
    if (json.at("format").get<std::string>() != kMapFormat.name)
      return DataLoss("it has another format");
    RETURN_IF_ERROR(CheckVersion("it", kMapFormat, json.at("version")));
    map = {FromHex(json.at("id")), json.at("name"),          json.at("epoch"),
           json.at("copies"),      json.at("vector_target"), json.at("adopted")};
    for (const Json& share : json.at("shares")) {
      map.shares.push_back({share.at("term"), FromHex(share.at("primary")),
                            DecodeIds(share.at("in_sync")), DecodeIds(share.at("syncing")),
                            FromHex(share.at("stand_in"))});
      if (share.contains("lost_at")) map.shares.back().lost_at = share["lost_at"].get<uint64_t>();
    }
    for (const auto& [server_id, server] : json.at("servers").items()) {
      map.servers[FromHex(server_id)] = {
          server.at("address"),
          server.at("zone"),
          server.at("joined"),
          server.at("replaced"),
          server.at("dropped"),
          static_cast<Drain>(std::clamp(server.at("drain").get<int>(), 0, 2))};
    }
    map.layout = json.at("layout");
    if (json.contains("resize")) {
      const Json& resize = json["resize"];
      map.resize = {resize.at("layout"), FromHex(resize.at("job")), resize.at("copies"),
                    resize.at("terms")};
      for (const Json& ids : resize.at("builders")) map.resize->builders.push_back(DecodeIds(ids));
    }
    return CheckMap(map);
  });
  RETURN_IF_ERROR(WithContext(decoded, "cannot read the cluster's map"));
  return map;
}

std::string ServerReport::Encode() const {
  return Dump({{"id", Hex(id)},
               {"epoch", epoch},
               {"share", EncodeShare(share)},
               {"term", term},
               {"stage", static_cast<int>(stage)},
               {"rows_of", EncodeShare(rows_of)},
               {"end", end},
               {"intact", intact},
               {"lagging", lagging},
               {"standing_in", standing_in},
               {"awaited", EncodeIds(awaited)},
               {"grants_lease", grants_lease},
               {"problem", problem}});
}

StatusOr<ServerReport> ServerReport::Decode(std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  ServerReport report;
  RETURN_IF_ERROR(CatchBadJson([&] {
    report = {FromHex(json.at("id")),
              json.at("epoch"),
              DecodeShare(json.at("share")),
              json.at("term"),
              static_cast<Stage>(std::clamp(json.at("stage").get<int>(), 0, 2)),
              DecodeShare(json.at("rows_of")),
              json.at("end"),
              json.at("intact"),
              json.at("lagging"),
              json.at("standing_in"),
              DecodeIds(json.at("awaited")),
              json.at("grants_lease"),
              json.at("problem")};
    return OkStatus();
  }));
  return report;
}

}  // namespace sparsekv
