#include "engine/job/change_plan.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "accessor/dense.h"
#include "base/hash.h"

namespace sparsekv {

CatalogEntry EntryOf(const Variable& variable) {
  return {variable.accessor.spec(), variable.accessor.stored_seed(), variable.made_by,
          variable.counters()};
}

Json Encode(const CatalogEntries& entries) {
  Json json = Json::object();
  for (const auto& [name, entry] : entries) {
    json[name] = {{"spec", EncodeSpec(entry.spec)},
                  {"stored_seed", entry.stored_seed},
                  {"made_by", entry.made_by},
                  {"counters", Encode(entry.counters)}};
  }
  return json;
}

CatalogEntries DecodeEntries(const Json& json) {
  CatalogEntries entries;
  for (const auto& [name, entry] : json.items()) {
    entries[name] = {DecodeSpec(entry.at("spec")), entry.at("stored_seed"), entry.at("made_by"),
                     DecodeCounters(entry.at("counters"))};
  }
  return entries;
}

Holdings Reference(std::span<const Holdings> servers) {
  Holdings reference =
      *std::ranges::max_element(servers, ClusterRecord::IsBehind, &Holdings::cluster);
  for (const Holdings& server : servers) {
    if (!server.cluster.HasSameHistory(reference.cluster)) continue;
    for (const auto& [name, entry] : server.variables) {
      CatalogEntry& joined = reference.variables.try_emplace(name, entry).first->second;
      joined.counters = Latest(joined.counters, entry.counters);
    }
  }
  return reference;
}

std::optional<size_t> FindDissenter(std::span<const Holdings> servers, const Holdings& reference) {
  for (size_t i = 0; i < servers.size(); ++i) {
    if (!HaveSameVariables(servers[i].variables, reference.variables)) return i;
  }
  return std::nullopt;
}

Json ClusterEdit(std::span<const Holdings> servers, const Holdings& reference,
                 uint64_t past_epoch) {
  ClusterRecord next = reference.cluster;
  if (next.id == 0) next.id = RandomId();
  next.epoch = std::max(next.epoch, past_epoch) + 1;
  next.shares.resize(servers.size());
  for (uint32_t i = 0; i < servers.size(); ++i) {
    next.shares[i].partitions = PartitionRange().Piece(i, servers.size());
    if (servers[i].cluster.id == 0) next.shares[i].store = RandomId();
  }
  return {{"cluster", Encode(next)}};
}

std::vector<Json> CatchUpEdits(const Holdings& server, const Holdings& reference) {
  std::vector<Json> edits;
  for (const auto& [name, entry] : server.variables) {
    if (!reference.variables.contains(name)) edits.push_back(DropEdit(name));
  }
  for (const auto& [name, wanted] : reference.variables) {
    const auto own = server.variables.find(name);
    const bool keeps_rows = own != server.variables.end() &&
                            own->second.made_by == wanted.made_by &&
                            own->second.stored_seed == wanted.stored_seed &&
                            CheckSameShape(own->second.spec, wanted.spec).ok();
    Json& edit = edits.emplace_back(keeps_rows ? ConfigureEdit(name, wanted.spec)
                                               : CreateEdit(name, wanted.spec));
    edit["counters"] = Encode(wanted.counters);
    if (!keeps_rows)
      edit.update({{"stored_seed", Hex(wanted.stored_seed)}, {"made_by", Hex(wanted.made_by)}});
  }
  return edits;
}

StatusOr<LoadPlan> PlanLoad(const std::string& name, const SavedVariables::value_type& source,
                            bool weights_only, const CatalogEntries& present) {
  const SavedVariable& saved = source.second;
  // A dense variable's keys depend on its name, so loading it under another name shifts them.
  const Key offset = saved.spec.shape ? FirstBlockKey(name) - FirstBlockKey(source.first) : 0;
  LoadPlan plan = LoadPlan::Whole(name, saved);
  plan.how = {weights_only, offset};
  if (!weights_only) return plan;
  plan.counters = saved.counters.OnlyClock();
  if (const auto found = present.find(name); found != present.end()) {
    const CatalogEntry& entry = found->second;
    RETURN_IF_ERROR(InVariable(CheckSameShape(entry.spec, saved.spec), name));
    plan.spec = entry.spec;
    plan.stored_seed = entry.stored_seed;
    plan.counters = entry.counters.OnlyClock();
  }
  return plan;
}

}  // namespace sparsekv
