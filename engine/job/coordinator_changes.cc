// The client's side of a change of the catalog. change_job.cc has the server's. Every kind of
// change runs the same phases, and differs only in its plan.
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "accessor/row_converter.h"
#include "base/logging.h"
#include "engine/job/coordinator.h"
#include "engine/job/cut.h"
#include "engine/job/settle.h"
#include "engine/job/upload.h"

namespace sparsekv {
namespace {

struct Plan {
  std::vector<std::vector<Json>> edits;  // By server. A server adds a load's edit itself.
  bool rewrites_rows = false;
};

// Checks, before a load is committed, that all servers read the same save, and that their rows add
// up to the count in its manifest.
Status CheckLoaded(const JobSession::Replies& replies) {
  std::vector<Json> reports;
  for (const JobMessage& reply : replies) reports.push_back(Parse(reply));
  for (const auto& entry : reports[0].items()) {
    uint64_t rows = 0;
    for (const Json& report : reports) {
      if (report.size() != reports[0].size() || !report.contains(entry.key()) ||
          report[entry.key()].at("layer") != entry.value().at("layer")) {
        return Aborted(
            "the servers read different saves: it changed during the load, or they do not share "
            "the directory");
      }
      rows += report[entry.key()].at("rows").get<uint64_t>();
    }
    const uint64_t saved_rows = entry.value().value("saved_rows", rows);
    if (rows != saved_rows) {
      return InVariable(
          DataLoss("its parts hold {} rows, and {} says {}", rows, kManifestFile, saved_rows),
          entry.key());
    }
  }
  return OkStatus();
}

// Plans a new epoch. After a loss, it also gives every server the cluster's variables.
void PlanEpoch(const View& view, std::span<const Holdings> servers, Plan& plan) {
  const Holdings reference = Reference(servers);
  // Epoch 1 is kept for a founding, so that clients can tell that from an accepted loss.
  const uint64_t past_epoch = view.loss.ok() ? 0 : std::max<uint64_t>(view.epoch, 1);
  const Json cluster = ClusterEdit(servers, reference, past_epoch);
  for (size_t i = 0; i < servers.size(); ++i) {
    if (!view.loss.ok()) plan.edits[i] = CatchUpEdits(servers[i], reference);
    plan.edits[i].push_back(cluster);
  }
}

void WarnOfVariablesLeft(const CatalogEntries& present, const Json& loaded) {
  CatalogEntries left = present;
  std::erase_if(left, [&](const auto& entry) { return loaded.contains(entry.first); });
  if (left.empty()) return;
  LogMessage(LogLevel::kWarning,
             fmt::format("going on after a loss, so some rows of these variables may be old or "
                         "untrained: {}",
                         ListNames(left)));
}

}  // namespace

struct Coordinator::Change {
  Json request;
  // Fills in the plan, from what each server has of the claimed variables.
  std::function<Status(const View&, std::span<const Holdings>, Plan&)> plan;
  std::span<const std::string> first_rows;
  std::string path;
  ProgressCallback progress;

  // These outlast an attempt.
  bool may_be_decided = false;
  bool decided = false;
  std::optional<std::string> attachment;

  bool Is(std::string_view kind) const { return request.at("job") == kind; }
};

Status Coordinator::RunPhases(Change& change, JobSession& session, Store::WriteId id) {
  Json request = change.request;
  request.update({{"writer", id.writer}, {"sequence", id.sequence}});
  const bool upload = request.contains("upload");
  ASSIGN_OR_RETURN(const auto claims, session.Start(request, upload ? "" : change.path));
  std::vector<Holdings> servers;
  for (const JobMessage& claim : claims) {
    const Json json = Parse(claim);
    servers.push_back({DecodeCluster(json.at("cluster")), DecodeEntries(json.at("variables"))});
  }
  // Every server has given us the claim, so an earlier attempt's change is no longer open on any.
  change.may_be_decided = change.decided = Parse(claims[0]).at("decided");
  if (change.decided) return OkStatus();

  const bool after_loss = !session.view().loss.ok();
  for (size_t i = 0; after_loss && i < servers.size(); ++i) {
    if (!servers[i].cluster.HasSameHistory(session.view().servers[i].cluster()))
      return Stale("another client has ended the loss meanwhile");
  }
  Plan plan{std::vector<std::vector<Json>>(servers.size())};
  RETURN_IF_ERROR(change.plan(session.view(), servers, plan));
  if (!change.Is("load") && std::ranges::all_of(plan.edits, &std::vector<Json>::empty))
    return session.RunOnAll({Json{{"nothing_to_do", true}}.dump()}).status();

  if (upload) RETURN_IF_ERROR(SendSave(session, change.path, request.value("source", "")));
  const CatalogEntries present = Reference(servers).variables;
  Json common{{"after_loss", after_loss}};
  if (change.Is("load")) common["present"] = Encode(present);
  if (plan.rewrites_rows) common["freeze_at_cut"] = true;
  JobSession::Commands commands;
  for (size_t i = 0; i < servers.size(); ++i) {
    common["edits"] = plan.edits[i];
    commands[i] = {common.dump()};
    if (!change.first_rows.empty() && !plan.edits[i].empty())
      commands[i].attachment = change.first_rows[i];
  }
  ASSIGN_OR_RETURN(auto prepared, session.Run(std::move(commands)));
  if (plan.rewrites_rows) {
    RETURN_IF_ERROR(MakeCut(session, {}, Json::object()).status());
    ASSIGN_OR_RETURN(prepared, session.RunOnAll({}));
  }
  RETURN_IF_ERROR(CheckLoaded(prepared));
  change.attachment = std::move(prepared[0].attachment);

  // No write to a new variable can be under way, and after a loss none can finish.
  const bool drain = !after_loss && !change.Is("create") && !change.Is("found");
  RETURN_IF_ERROR(MakeCut(session, {drain, !after_loss}, Json::object()).status());
  session.PassPointOfNoReturn();
  change.may_be_decided = true;
  RETURN_IF_ERROR(session.RunOnFirst({}).status());
  change.decided = true;
  if (after_loss) WarnOfVariablesLeft(present, Parse(prepared[0]));
  return session.RunOnOthers({}).status();
}

Status Coordinator::Attempt(Change& change, const ViewPtr& view, Store::WriteId id) {
  // After a loss, server 0 may be unable to say what became of a change. None of that matters now.
  const bool any_stands_in = std::ranges::any_of(view->servers, &Standing::stands_in);
  for (size_t i = 0; !view->loss.ok() && i < view->servers.size(); ++i) {
    for (const uint64_t promised : view->servers[i].changes.promised) {
      const Standing& first = view->servers[0];
      if (std::ranges::count(first.changes.open, promised) == 0 &&
          (any_stands_in || !first.cluster().HasSameHistory(view->servers[i].cluster())))
        RETURN_IF_ERROR(FinishChange(servers_, view, i, promised, /*commit=*/false));
    }
  }
  JobSession session(servers_, view, change.progress);
  return session.EndWith(CatchBadJson([&] { return RunPhases(change, session, id); }));
}

Status Coordinator::RunChange(Change& change, IfLost if_lost) {
  ASSIGN_OR_RETURN(const Ticket ticket, TakeTicket());
  const Store::WriteId id = writers_.Take();
  const Status status = WithView(
      [&](const ViewPtr& view) {
        // Forming the new view has finished the change on every server.
        if (change.decided && view->loss.ok()) return OkStatus();
        const Status attempted = Attempt(change, view, id);
        if (change.may_be_decided) view->outdated = true;
        return attempted;
      },
      if_lost);
  if (status.ok() || !change.may_be_decided) {
    writers_.GiveBack(id);
    return status;
  }
  return {UnlessStale(status, absl::StatusCode::kUnavailable).code(),
          fmt::format("{}; the {} {}, and any client will finish it on all servers or on none",
                      MessageOf(status), change.request["job"].get<std::string>(),
                      change.decided ? "was decided" : "may have been decided")};
}

Status Coordinator::Found(const ViewPtr& view) {
  Change change{{{"job", "found"}}};
  change.plan = [&](const View& blank, std::span<const Holdings> servers, Plan& plan) -> Status {
    const Holdings reference = Reference(servers);
    if (reference.cluster.id != 0) return OkStatus();
    if (const std::optional<size_t> dissenter = FindDissenter(servers, reference))
      return LossOf(servers_.name(*dissenter), "its variables differ from the others'");
    PlanEpoch(blank, servers, plan);
    return OkStatus();
  };
  return Attempt(change, view, {0, 0});
}

Status Coordinator::AcceptLoss() {
  Change change{{{"job", "accept_loss"}}};
  change.plan = [](const View& view, std::span<const Holdings> servers, Plan& plan) {
    PlanEpoch(view, servers, plan);
    return OkStatus();
  };
  return RunChange(change, IfLost::kProceed);
}

// Here and in Drop, servers differ only if a plain gRPC client has reached just some of them.
Status Coordinator::Create(std::string_view name, const VariableSpec& spec,
                           std::span<const std::string> first_rows) {
  Change change{.request = {{"job", "create"}, {"name", name}}, .first_rows = first_rows};
  change.plan = [&](const View&, std::span<const Holdings> servers, Plan& plan) -> Status {
    for (size_t i = 0; i < servers.size(); ++i) {
      const auto present = servers[i].variables.find(name);
      if (present == servers[i].variables.end()) {
        plan.edits[i].push_back(CreateEdit(name, spec));
      } else {
        RETURN_IF_ERROR(CheckSameSpec(name, present->second.spec, spec));
      }
    }
    return OkStatus();
  };
  return RunChange(change);
}

Status Coordinator::Drop(std::string_view name) {
  RETURN_IF_ERROR(CheckName(name));
  Change change{{{"job", "drop"}, {"name", name}}};
  change.plan = [&](const View&, std::span<const Holdings> servers, Plan& plan) -> Status {
    for (size_t i = 0; i < servers.size(); ++i) {
      if (servers[i].variables.contains(name)) plan.edits[i].push_back(DropEdit(name));
    }
    if (!std::ranges::all_of(plan.edits, &std::vector<Json>::empty)) return OkStatus();
    return NotFound("no variable \"{}\"", name);
  };
  return RunChange(change);
}

Status Coordinator::Configure(std::string_view name, const SpecChanges& changes) {
  RETURN_IF_ERROR(CheckName(name));
  Change change{{{"job", "configure"}, {"name", name}}};
  change.plan = [&](const View&, std::span<const Holdings> servers, Plan& plan) -> Status {
    const Holdings reference = Reference(servers);
    if (reference.variables.empty() || FindDissenter(servers, reference))
      return NotFound("no variable \"{}\"", name);
    const VariableSpec& present = reference.variables.begin()->second.spec;
    VariableSpec spec = present;
    if (changes.optimizer) spec.optimizer = *changes.optimizer;
    if (changes.admission) spec.admission = *changes.admission;
    if (changes.expiry) spec.expiry = *changes.expiry;
    RETURN_IF_ERROR(InVariable(Validate(spec), name));
    if (spec == present) return OkStatus();
    for (std::vector<Json>& edits : plan.edits) edits.push_back(ConfigureEdit(name, spec));
    plan.rewrites_rows = !KeepsRows(present, spec);
    return OkStatus();
  };
  return RunChange(change);
}

StatusOr<std::optional<std::string>> Coordinator::Load(std::optional<std::string_view> name,
                                                       const std::string& directory,
                                                       const LoadOptions& options, uint64_t group) {
  Change change{
      .request = {{"job", "load"}, {"weights_only", options.weights_only}, {"group", group}},
      .path = directory,
      .progress = options.progress};
  if (options.upload) change.request["upload"] = true;
  if (name) {
    const std::string_view source = options.source.empty() ? *name : options.source;
    RETURN_IF_ERROR(CheckName(*name));
    RETURN_IF_ERROR(CheckName(source));
    change.request.update({{"name", *name}, {"source", source}});
  } else if (!options.source.empty()) {
    return InvalidArgument("a source names one variable, so it cannot go with loading all");
  }
  // Loading all variables begins an epoch even if this client knows of no loss, since another may.
  change.plan = [&](const View& view, std::span<const Holdings> servers, Plan& plan) {
    if (!name && (servers[0].cluster.id != 0 || !view.loss.ok())) PlanEpoch(view, servers, plan);
    return OkStatus();
  };
  RETURN_IF_ERROR(RunChange(change, name ? IfLost::kFail : IfLost::kProceed));
  return std::move(change.attachment);
}

}  // namespace sparsekv
