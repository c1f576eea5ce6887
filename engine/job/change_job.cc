// One server's side of a create, drop, configure or load, and of founding the cluster or accepting
// a loss. It builds the new variables beside the old ones, and swaps them in at a cut.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/scratch_directory.h"
#include "engine/job/change_plan.h"
#include "engine/job/cut.h"
#include "engine/job/upload.h"
#include "engine/log/log_format.h"

namespace sparsekv {
namespace {

// Not thread-safe. Each method serves one or more phases.
class ChangeJob {
 public:
  ChangeJob(const JobContext& context, Job& job, const Json& request)
      : context_(context), state_(context.state), job_(job), request_(request) {}

  Status Run(const std::string& path, Activity& activity) {
    RETURN_IF_ERROR(Claim());
    if (request_.contains("upload")) {
      ASSIGN_OR_RETURN(uploaded_, ScratchDirectory::In(context_.scratch_parent));
      ASSIGN_OR_RETURN(save_, ReceiveSave(job_, uploaded_->path()));
    } else if (request_.at("job") == "load") {
      ASSIGN_OR_RETURN(save_, context_.Resolve(path));
    }
    ASSIGN_OR_RETURN(const JobMessage* command, job_.NextCommand());
    ASSIGN_OR_RETURN(const Json plan, ParseJson(command->json));
    if (plan.contains("nothing_to_do")) {
      job_.Reply({});
      return OkStatus();
    }
    if (!plan.contains("freeze_at_cut")) {
      RETURN_IF_ERROR(Prepare(plan, command->attachment));
    } else {
      RETURN_IF_ERROR(FreezeAtCut());
      RETURN_IF_ERROR(job_.NextCommand().status());
      RETURN_IF_ERROR(Prepare(plan, std::nullopt));
    }
    return Swap(activity);
  }

 private:
  bool is_first() const { return context_.server_index == 0; }

  // Waits for other changes of the variables, and reports what this server has of them.
  Status Claim() {
    if (request_.contains("name")) {
      RETURN_IF_ERROR(CheckName(request_["name"].get<std::string>()));
      scope_ = Scope::value_type{request_["name"]};
    }
    ASSIGN_OR_RETURN(change_,
                     context_.changes.Begin(job_.id(), scope_, [&] { return job_.Progress(0); }));
    CatalogEntries entries;
    for (const VariablePtr& variable : state_.catalog().All()) {
      if (!scope_ || scope_->contains(variable->name)) entries[variable->name] = EntryOf(*variable);
    }
    if (is_first()) origin_ = {request_.at("writer"), request_.at("sequence")};
    ASSIGN_OR_RETURN(const bool decided, state_.commit_order().ledger().Applied(origin_));
    job_.Reply({Json{
        {"cluster", Encode(state_.cluster())}, {"variables", Encode(entries)}, {"decided", decided}}
                    .dump()});
    return OkStatus();
  }

  // Rows must not change while a configure copies them. Stopping their writes at a cut leaves none
  // half done.
  Status FreezeAtCut() {
    job_.Reply({});
    ASSIGN_OR_RETURN(const AtCut cut, AwaitCut(context_, job_));
    frozen_ = state_.HoldWrites(scope_);
    job_.Reply({});
    return OkStatus();
  }

  // Adds the load's edit to `edits`, and drops their other edits of the variables that it loads.
  // Returns the manifest.
  StatusOr<Manifest> AddLoad(const SaveDirectory& save, const Json& plan, Json& edits) {
    ASSIGN_OR_RETURN(Manifest manifest, save.Read());
    if (request_.contains("source")) {
      const std::string source = request_["source"];
      if (!manifest.variables.contains(source)) {
        return NotFound("the save at {} has no variable \"{}\"; it has: {}", save.path().native(),
                        source, ListNames(manifest.variables));
      }
      std::erase_if(manifest.variables, [&](const auto& entry) { return entry.first != source; });
      manifest.attachment.reset();
    }
    const CatalogEntries present = DecodeEntries(plan.at("present"));
    const ReplayParts* copies = change_->replay_parts();
    LoggedLoad load{copies != nullptr ? copies->name() : ""};
    bool replaces = false;
    for (const auto& source : manifest.variables) {
      const std::string name = request_.value("name", source.first);
      ASSIGN_OR_RETURN(load.plans.emplace_back(),
                       PlanLoad(name, source, request_.at("weights_only"), present));
      replaces |= present.contains(name);
      std::erase_if(edits.get_ref<Json::array_t&>(), [&](const Json& edit) {
        return edit.value("create", edit.value("configure", edit.value("drop", ""))) == name;
      });
    }
    if (replaces && is_first() && context_.rules.admit_load && !plan.at("after_loss")) {
      RETURN_IF_ERROR(
          context_.rules.admit_load(request_.at("group"), [&] { return job_.Progress(0); }));
    }
    edits.push_back(Encode(load));
    return manifest;
  }

  // For the coordinator, which checks that all servers have loaded one save, and all of it.
  Json DescribeLoad(const Manifest& manifest) const {
    Json report = Json::object();
    for (const auto& [source, saved] : manifest.variables) {
      const std::string name = request_.value("name", source);
      const auto& replacements = change_->staged().replacements;
      const auto built = std::ranges::find(replacements, name, &StagedChange::Replacement::name);
      report[name] = {{"layer", Hex(saved.layers.back().id)},
                      {"rows", built->variable->table->stats().keys.rows}};
      if (saved.rows_exact) report[name]["saved_rows"] = saved.rows;
    }
    return report;
  }

  // Builds the new variables, and makes the change durable. `first_rows` is a log record's body.
  Status Prepare(const Json& plan, const std::optional<std::string>& first_rows) {
    Json edits = plan.at("edits");
    const RowProgress progress = [this](uint64_t rows) { return job_.Progress(rows); };
    Manifest manifest;
    std::optional<PartSource> parts;
    if (save_) {
      const SaveDirectory& save = *save_;
      ASSIGN_OR_RETURN(manifest, AddLoad(save, plan, edits));
      parts.emplace(PartSource{save.files(),
                               [&save](const std::string& file) { return save.Locate(file); },
                               progress, change_->replay_parts()});
    }
    // After a loss, this server may have to rewrite rows to catch up with a configure. Clients
    // cannot finish any write in that state, so there is no need to stop them at a cut.
    if (plan.at("after_loss")) frozen_ = state_.HoldWrites(std::nullopt);

    const auto texts = std::make_shared<std::pair<std::string, std::string>>(
        EncodeChange(job_.id(), edits), first_rows.value_or(""));
    LogRecord record;
    if (first_rows) {
      ASSIGN_OR_RETURN(record, DecodeRecord(AsBytes(texts->second), kLogFormat.version));
    }
    record.origin = origin_;
    record.catalog_change = texts->first;
    RETURN_IF_ERROR(change_->Stage(std::move(record), texts, parts ? &*parts : nullptr, progress));
    RETURN_IF_ERROR(change_->MakeDurable(/*to_promise=*/!is_first()));

    JobMessage reply{DescribeLoad(manifest).dump()};
    if (save_ && manifest.attachment && is_first()) {
      ASSIGN_OR_RETURN(reply.attachment, save_->ReadFile(*manifest.attachment));
    }
    job_.Reply(std::move(reply));
    return OkStatus();
  }

  // From the cut on, calls on the variables wait for the decision, and all others go on.
  Status Swap(Activity& activity) {
    ASSIGN_OR_RETURN(AtCut cut, AwaitCut(context_, job_));
    RETURN_IF_ERROR(state_.CheckRoomFor(change_->staged()));
    if (Backups* backups = state_.commit_order().backups())
      RETURN_IF_ERROR(backups->ClaimShare(state_.cluster().version));
    change_->Overtake(std::move(cut.partial_writes));
    if (context_.server_count > 1) change_->EnterDoubt();
    cut.hold.reset();
    // The doubt now keeps writes away from the old rows. A lone server has none, and stays frozen.
    if (context_.server_count > 1) frozen_.reset();
    if (!is_first()) change_->Promise(std::exchange(activity, {}));
    job_.Reply({});

    RETURN_IF_ERROR(job_.NextCommand().status());
    if (!is_first()) return RunFinish(context_, job_, job_.id(), /*commit=*/true);
    ASSIGN_OR_RETURN(const Receipt receipt, change_->Decide(/*sync=*/true));
    frozen_.reset();
    std::exchange(activity, {}).LogOutcome(OkStatus());
    job_.Reply({.receipt = receipt});
    // Keep the turn until the client has finished the change everywhere, and ends the job.
    job_.NextCommand().IgnoreError();
    return OkStatus();
  }

  const JobContext& context_;
  StoreState& state_;
  Job& job_;
  const Json& request_;
  Scope scope_;
  Origin origin_;  // Server 0 logs its decision under it, and so recognizes a repeated change.
  std::unique_ptr<ScratchDirectory> uploaded_;
  std::optional<SaveDirectory> save_;
  std::unique_ptr<Barriers::Barrier> frozen_;
  std::unique_ptr<OpenChanges::Change> change_;
};

}  // namespace

Status RunChange(const JobContext& context, Job& job, const Json& request, const std::string& path,
                 Activity& activity) {
  return ChangeJob(context, job, request).Run(path, activity);
}

}  // namespace sparsekv
