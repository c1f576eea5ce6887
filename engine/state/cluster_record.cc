#include "engine/state/cluster_record.h"

#include <nlohmann/json.hpp>

#include "base/hash.h"

namespace sparsekv {

Json Encode(const ClusterRecord& record) {
  Json shares = Json::array();
  for (const auto& [partitions, store] : record.shares) {
    shares.push_back({{"partitions", {partitions.begin, partitions.end}},
                      {"stores", Json::array({Hex(store)})}});
  }
  return {{"id", Hex(record.id)},
          {"epoch", record.epoch},
          {"shares", std::move(shares)},
          {"version", record.version},
          {"last_change", Hex(record.last_change)}};
}

ClusterRecord DecodeCluster(const Json& json) {
  ClusterRecord record{FromHex(json.at("id")),
                       json.at("epoch"),
                       {},
                       json.at("version"),
                       FromHex(json.at("last_change"))};
  for (const Json& share : json.at("shares")) {
    const Json& partitions = share.at("partitions");
    record.shares.push_back(
        {{partitions.at(0), partitions.at(1)}, FromHex(share.at("stores").at(0))});
  }
  return record;
}

}  // namespace sparsekv
