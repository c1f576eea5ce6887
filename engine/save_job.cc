#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "engine/job_bodies.h"
#include "engine/variable_snapshot.h"

namespace sparsekv {
namespace {

constexpr size_t kRememberedSaves = 8;

StatusOr<std::vector<VariablePtr>> Chosen(const Catalog& catalog, const Json& request) {
  if (!request.contains("name")) return catalog.All();
  ASSIGN_OR_RETURN(VariablePtr variable, catalog.Get(request["name"].get<std::string>()));
  return std::vector{std::move(variable)};
}

// The last layer of each saved variable, and how many it has.
StatusOr<Json> DescribeChains(const SaveDirectory& directory) {
  ASSIGN_OR_RETURN(const Manifest manifest, directory.ReadOrEmpty());
  Json chains = Json::object();
  for (const auto& [name, saved] : manifest.variables) {
    chains[name] = {{"last", Hex(saved.layers.back().id)}, {"layers", saved.layers.size()}};
  }
  return StatusOr<Json>(absl::in_place, std::move(chains));
}

using Bases = std::map<std::string, uint64_t, std::less<>>;

Bases DecodeBases(const Json& json) {
  Bases bases;
  for (const auto& entry : json.items()) bases[entry.key()] = FromHex(entry.value());
  return bases;
}

// Returns, for each increment that this server cannot write, why not.
StatusOr<std::map<std::string, std::string>> Cut(Core& core, const Json& request,
                                                 const Bases& bases, VariableSnapshot& snapshot) {
  std::map<std::string, std::string> refused;
  StatusOr<std::vector<VariablePtr>> chosen;
  core.journal().Between([&] {
    chosen = Chosen(core.catalog(), request);
    for (const VariablePtr& variable : chosen.value_or(std::vector<VariablePtr>())) {
      uint32_t since = 0;
      if (const auto base = bases.find(variable->name); base != bases.end()) {
        const auto mark = std::ranges::find(variable->saves, base->second, &SaveMark::id);
        if (mark != variable->saves.end())
          since = mark->epoch + 1;
        else
          refused[variable->name] =
              "the directory's last save is not one of those made since the variable was created, "
              "loaded or reopened";
      }
      snapshot.Add(variable, since);
    }
  });
  snapshot.Cut();
  RETURN_IF_ERROR(chosen.status());
  for (size_t i = 0; i < chosen->size(); ++i) {
    const Snapshot::Member& member = snapshot.members()[i];
    if (member.since != 0 && !member.knows_erasures)
      refused[(*chosen)[i]->name] = "too many keys were erased since the last save";
  }
  return refused;
}

// Done before the commit, since no manifest will ever name the id of a save that failed.
void Remember(Core& core, const VariableSnapshot& snapshot, uint64_t id) {
  for (size_t i = 0; i < snapshot.variables().size(); ++i) {
    VariablePtr current;
    core.journal().Between([&] {
      current = core.catalog().Find(snapshot.variables()[i]->name);
      if (!current || current->table != snapshot.members()[i].table) return;
      current->saves.push_back({id, snapshot.members()[i].epoch});
      if (current->saves.size() > kRememberedSaves) current->saves.pop_front();
    });
  }
}

// Steps 1 and 2. The second needs no command: a snapshot that waited would hold up writes.
// False if an increment was refused.
StatusOr<bool> WriteParts(const JobContext& context, Job& job, const Json& request,
                          const SaveDirectory& directory, const Bases& bases) {
  RETURN_IF_ERROR(directory.CheckPending(job.id()));
  const auto progress = [&](uint64_t rows) { return job.Progress(rows); };
  ASSIGN_OR_RETURN(VariableSnapshot snapshot,
                   VariableSnapshot::Begin(context.core.tiers(), Snapshot::Use::kSave, progress));
  ASSIGN_OR_RETURN(const auto refused, Cut(context.core, request, bases, snapshot));
  job.Reply({Json(refused).dump()});
  if (!refused.empty()) return false;

  PartWriter writer(directory.files(), directory.path(),
                    SaveDirectory::PartPrefix(job.id(), context.server_index));
  // Once the parts are reported, only server 0 can know whether a manifest needs them.
  absl::Cleanup unless_reported = [&] { writer.RemoveAll(); };
  ASSIGN_OR_RETURN(std::vector<SavedVariable> saved, snapshot.Write(writer, job.id(), progress));
  if (!directory.CheckPending(job.id()).ok()) return Aborted("server 0 has given up the save");
  std::move(unless_reported).Cancel();

  Remember(context.core, snapshot, job.id());
  SavedVariables variables;
  for (size_t i = 0; i < saved.size(); ++i)
    variables[snapshot.variables()[i]->name] = std::move(saved[i]);
  job.Reply({Encode(variables).dump()});
  return true;
}

}  // namespace

Status RunSave(const JobContext& context, Job& job, const Json& request, const std::string& path) {
  ASSIGN_OR_RETURN(const SaveDirectory directory, context.Resolve(path));
  RETURN_IF_ERROR(Chosen(context.core.catalog(), request).status());
  std::unique_ptr<DraftSave> pending;
  Json chains = Json::object();
  if (context.server_index == 0) {
    ASSIGN_OR_RETURN(pending, DraftSave::Begin(directory, job.id()));
    ASSIGN_OR_RETURN(chains, DescribeChains(directory));
  }
  job.Reply({chains.dump()});

  ASSIGN_OR_RETURN(const JobMessage* cut, job.NextCommand());
  ASSIGN_OR_RETURN(const Json bases_json, ParseJson(cut->json));
  const Bases bases = DecodeBases(bases_json);
  ASSIGN_OR_RETURN(const bool written, WriteParts(context, job, request, directory, bases));
  // The coordinator will end the job. Until then, other servers may still look for the marker.
  if (!written) return job.NextCommand().status();
  if (!pending) return OkStatus();

  ASSIGN_OR_RETURN(const JobMessage* commit, job.NextCommand());
  ASSIGN_OR_RETURN(const Json variables, ParseJson(commit->json));
  RETURN_IF_ERROR(pending->Commit(
      {DecodeVariables(variables), bases, !request.contains("name"), commit->attachment}));
  pending.reset();
  context.core.last_save = std::chrono::steady_clock::now();
  job.Reply({});
  return OkStatus();
}

}  // namespace sparsekv
