// Works out each server's edits for a change of the catalog, from what the servers have.
#pragma once

#include <algorithm>

#include "engine/state/staged_change.h"

namespace sparsekv {

// A variable without its rows.
struct CatalogEntry {
  VariableSpec spec;
  uint64_t stored_seed = 0;
  uint64_t made_by = 0;
  Counters counters;
};

using CatalogEntries = std::map<std::string, CatalogEntry, std::less<>>;

// What one server has of the variables that a change has claimed.
struct Holdings {
  ClusterRecord cluster;
  CatalogEntries variables;
};

// Compares two servers' maps of variables by name, apart from rows and counters.
template <typename Variables>
bool HaveSameVariables(const Variables& first, const Variables& second) {
  return std::ranges::equal(first, second, [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.spec == b.second.spec &&
           a.second.stored_seed == b.second.stored_seed;
  });
}

CatalogEntry EntryOf(const Variable& variable);
Json Encode(const CatalogEntries& entries);
// Throws on bad JSON, so call it inside CatchBadJson.
CatalogEntries DecodeEntries(const Json& json);

// The cluster's catalog, as the servers that have finished the most changes have it.
Holdings Reference(std::span<const Holdings> servers);
// The first server whose variables differ from the reference's, if any does.
std::optional<size_t> FindDissenter(std::span<const Holdings> servers, const Holdings& reference);

// The edit that begins a new epoch, or founds the cluster. Its epoch is above `past_epoch`.
Json ClusterEdit(std::span<const Holdings> servers, const Holdings& reference, uint64_t past_epoch);
// The edits that give a server the reference's variables. It keeps its rows where they belong to
// the same variable, and otherwise starts with none.
std::vector<Json> CatchUpEdits(const Holdings& server, const Holdings& reference);

// How the saved variable `source` becomes the variable `name`. `present` are the variables that
// exist, which a load of weights alone needs.
StatusOr<LoadPlan> PlanLoad(const std::string& name, const SavedVariables::value_type& source,
                            bool weights_only, const CatalogEntries& present);

}  // namespace sparsekv
