// The save job. Every server writes its own rows as parts, and server 0 then writes the manifest.
#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "engine/job/cut.h"
#include "engine/save/draft_save.h"
#include "engine/save/save_names.h"
#include "engine/save/variable_snapshot.h"

namespace sparsekv {
namespace {

constexpr size_t kRememberedSaves = 8;

StatusOr<std::vector<VariablePtr>> RequestedVariables(const Catalog& catalog, const Json& request) {
  if (!request.contains("name")) return catalog.All();
  ASSIGN_OR_RETURN(VariablePtr variable, catalog.Get(request["name"].get<std::string>()));
  return std::vector{std::move(variable)};
}

// For each variable already in the directory, the id of its last layer and the number of layers.
StatusOr<Json> DescribeChains(const SaveDirectory& directory) {
  ASSIGN_OR_RETURN(const Manifest manifest, directory.ReadOrEmpty());
  Json chains = Json::object();
  for (const auto& [name, saved] : manifest.variables) {
    chains[name] = {{"last", Hex(saved.layers.back().id)}, {"layers", saved.layers.size()}};
  }
  return OkJson(std::move(chains));
}

// For each variable to be saved as an increment, the id of the layer that the increment follows.
using Bases = std::map<std::string, uint64_t, std::less<>>;

Bases DecodeBases(const Json& json) {
  Bases bases;
  for (const auto& entry : json.items()) bases[entry.key()] = FromHex(entry.value());
  return bases;
}

// Sets `since` to the first epoch that an increment on top of the save `base` must include. If
// there can be no such increment, returns the reason instead.
std::optional<std::string> FindBase(const Variable& variable, uint64_t base,
                                    const std::string& settings, uint32_t& since)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
  const auto mark = std::ranges::find(variable.saves, base, &SaveMark::id);
  if (mark == variable.saves.end()) {
    return "the directory's last save is not one of those made since the variable was created, "
           "loaded or reopened";
  }
  if (mark->settings != settings)
    return "the directory's last save had another weights_only, dtype or min_score, or a shrink "
           "has changed the scores";
  since = mark->epoch + 1;
  return std::nullopt;
}

struct CutResult {
  std::vector<std::string> settings;  // For each variable's SaveMark.
  // By variable, why this server cannot write an increment.
  std::map<std::string, std::string> refused;
};

// Adds the requested variables to `snapshot`, and makes the cut.
StatusOr<CutResult> Cut(StoreState& state, const Json& request, const Bases& bases,
                        VariableSnapshot& snapshot) {
  const bool weights_only = request.value("weights_only", false);
  std::optional<double> min_score;
  if (request.contains("min_score")) min_score = request["min_score"].get<double>();
  std::optional<DType> dtype;
  if (request.contains("dtype")) {
    ASSIGN_OR_RETURN(dtype, DTypeFromName(request["dtype"].get<std::string>()));
  }
  CutResult cut;
  StatusOr<std::vector<VariablePtr>> chosen;
  state.commit_order().WithCommitsPaused([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
    chosen = RequestedVariables(state.catalog(), request);
    for (const VariablePtr& variable : chosen.value_or(std::vector<VariablePtr>())) {
      auto serving =
          weights_only ? std::make_unique<ServingExport>(*variable, min_score, dtype) : nullptr;
      const std::string& settings = cut.settings.emplace_back(serving ? serving->Settings() : "");
      uint32_t since = 0;
      if (const auto base = bases.find(variable->name); base != bases.end()) {
        if (auto why = FindBase(*variable, base->second, settings, since))
          cut.refused[variable->name] = *why;
      }
      snapshot.Add(variable, since, std::move(serving));
    }
  });
  snapshot.Cut();
  RETURN_IF_ERROR(chosen.status());
  for (size_t i = 0; i < chosen->size(); ++i) {
    const Snapshot::Source& source = snapshot.sources()[i];
    if (source.since != 0 && !source.knows_erasures)
      cut.refused[(*chosen)[i]->name] = "too many keys were erased since the last save";
  }
  return cut;
}

// Notes in each variable that later increments can build on the save `id`. This is safe before the
// save is committed: if it fails, no manifest names its id, so no increment asks for it.
void RememberSave(StoreState& state, const VariableSnapshot& snapshot, const CutResult& cut,
                  uint64_t id) {
  for (size_t i = 0; i < snapshot.variables().size(); ++i) {
    VariablePtr current;
    state.commit_order().WithCommitsPaused([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) {
      current = state.catalog().Find(snapshot.variables()[i]->name);
      if (!current || current->table != snapshot.sources()[i].table) return;
      current->saves.push_back({id, snapshot.sources()[i].epoch, cut.settings[i]});
      if (current->saves.size() > kRememberedSaves) current->saves.pop_front();
    });
  }
}

// Makes the cut, and writes the parts. The writing starts without waiting for a command, because an
// idle snapshot would hold up writes. Returns what this server saved, or nothing if it refused an
// increment.
StatusOr<std::optional<SavedVariables>> WriteParts(const JobContext& context, Job& job,
                                                   const Json& request,
                                                   const SaveDirectory& directory,
                                                   VariableSnapshot snapshot, Bases& bases) {
  const auto progress = [&](uint64_t rows) { return job.Progress(rows); };
  CutResult cut;
  {
    ASSIGN_OR_RETURN(const AtCut held, AwaitCut(context, job));
    bases = DecodeBases(Json::parse(held.command).at("bases"));
    // Not before now, since the writes that had to finish may have needed memory.
    RETURN_IF_ERROR(snapshot.PauseEviction(progress));
    ASSIGN_OR_RETURN(cut, Cut(context.state, request, bases, snapshot));
  }
  // The job is now in nobody's way, so it may outlast a break in the network.
  job.SetLease(kLongestLease);
  job.Reply({Json(cut.refused).dump()});
  if (!cut.refused.empty()) return std::nullopt;

  PartWriter writer(directory.files(), directory.path(),
                    PartPrefix(job.id(), context.server_index));
  // On failure, remove the parts, but only until they are reported. After that the manifest may
  // name them, and cleaning up is left to server 0.
  absl::Cleanup unless_reported = [&] { writer.RemoveAll(); };
  ASSIGN_OR_RETURN(std::vector<SavedVariable> saved, snapshot.Write(writer, job.id(), progress));
  const Status drafted = directory.CheckDraftIsHere(job.id());
  if (absl::IsFailedPrecondition(drafted)) return Aborted("server 0 has given up the save");
  RETURN_IF_ERROR(drafted);
  std::move(unless_reported).Cancel();

  RememberSave(context.state, snapshot, cut, job.id());
  SavedVariables variables;
  for (size_t i = 0; i < saved.size(); ++i)
    variables[snapshot.variables()[i]->name] = std::move(saved[i]);
  job.Reply({Encode(variables).dump()});
  return variables;
}

}  // namespace

Status RunSave(const JobContext& context, Job& job, const Json& request, const std::string& path) {
  ASSIGN_OR_RETURN(const SaveDirectory directory, context.Resolve(path));
  ASSIGN_OR_RETURN(const auto chosen, RequestedVariables(context.state.catalog(), request));
  const auto scores = [](const VariablePtr& variable) {
    return variable->accessor.spec().accessor.has_value();
  };
  if (request.contains("min_score") && std::ranges::none_of(chosen, scores))
    return InvalidArgument("min_score needs a variable with the click-through accessor");
  std::unique_ptr<DraftSave> draft;
  Json chains = Json::object();
  if (context.server_index == 0) {
    ASSIGN_OR_RETURN(draft, DraftSave::Begin(directory, job.id()));
    ASSIGN_OR_RETURN(chains, DescribeChains(directory));
  }
  RETURN_IF_ERROR(directory.CheckDraftIsHere(job.id()));
  ASSIGN_OR_RETURN(VariableSnapshot snapshot,
                   VariableSnapshot::Begin(context.state.tiers(), Snapshot::Use::kSave,
                                           [&](uint64_t rows) { return job.Progress(rows); }));
  job.Reply({chains.dump()});

  Bases bases;
  ASSIGN_OR_RETURN(const auto written,
                   WriteParts(context, job, request, directory, std::move(snapshot), bases));
  // An increment was refused, so the coordinator will end this job. Wait for that: returning now
  // would remove the draft's marker file, which other servers may still be checking.
  if (!written) return job.NextCommand().status();
  if (!draft) return OkStatus();

  ASSIGN_OR_RETURN(const JobMessage* commit, job.NextCommand());
  ASSIGN_OR_RETURN(const Json variables, ParseJson(commit->json));
  RETURN_IF_ERROR(draft->Commit(
      {DecodeVariables(variables), bases, !request.contains("name"), commit->attachment}));
  draft.reset();
  context.state.last_save = std::chrono::steady_clock::now();
  job.Reply({});
  return OkStatus();
}

}  // namespace sparsekv
