// The client's side of a save. save_job.cc has the server's.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "engine/job/coordinator.h"
#include "engine/job/cut.h"

namespace sparsekv {
namespace {

// A load must read every layer of a save, so at this many the next save is a full one.
constexpr size_t kMaxLayers = 16;

// Each server reports the rows that it saved of each variable. This merges the reports into one.
StatusOr<SavedVariables> JoinShares(const JobSession::Replies& replies) {
  SavedVariables joined = DecodeVariables(Parse(replies[0]));
  for (size_t server = 1; server < replies.size(); ++server) {
    SavedVariables share = DecodeVariables(Parse(replies[server]));
    if (!HaveSameVariables(joined, share)) {
      return Aborted(
          "servers 0 and {} have different variables, since a create or a drop has reached only "
          "some servers; repeat it, or drop the variable",
          server);
    }
    for (auto& [name, variable] : joined) {
      variable.counters = Latest(variable.counters, share[name].counters);
      variable.rows += share[name].rows;
      variable.waiting_keys += share[name].waiting_keys;
      std::ranges::move(share[name].layers[0].parts, std::back_inserter(variable.layers[0].parts));
    }
  }
  return joined;
}

}  // namespace

struct Coordinator::Save {
  Ticket ticket;
  std::optional<std::string> name;
  SaveOptions options;
  std::unique_ptr<JobSession> session;
  // For each variable saved as an increment, the id of the layer that the increment follows.
  Json bases;
  // For each variable that must be saved in full, the reason.
  std::map<std::string, std::string> why_full;
  // Whether every server has made its cut.
  bool cut = false;
  size_t partial_writes = 0;
};

// Runs a save up to the cut. If a server cannot write an increment of some variable, this leaves
// `save.cut` false and adds the variable to `save.why_full`.
Status Coordinator::CutSave(Save& save, const std::string& directory) {
  Json request{{"job", "save"}, {"weights_only", save.options.weights_only}};
  if (save.options.min_score) request["min_score"] = *save.options.min_score;
  if (save.options.dtype) request["dtype"] = NameOf(*save.options.dtype);
  if (save.name) request["name"] = *save.name;
  ASSIGN_OR_RETURN(const auto opened, save.session->Start(std::move(request), directory));
  save.bases = Json::object();
  const Json chains = save.options.incremental ? Parse(opened[0]) : Json::object();
  for (const auto& chain : chains.items()) {
    if (chain.value().at("layers") >= kMaxLayers)
      save.why_full[chain.key()] = fmt::format("its save already had {} layers", kMaxLayers);
    if (!save.why_full.contains(chain.key())) save.bases[chain.key()] = chain.value().at("last");
  }
  const CutRules rules{.in_step = !save.session->view().servers[0].exempt};
  ASSIGN_OR_RETURN(const CutOutcome cut, MakeCut(*save.session, rules, {{"bases", save.bases}}));
  save.partial_writes += cut.partial_writes;
  save.cut = true;
  for (const JobMessage& reply : cut.replies) {
    for (const auto& [name, why] : Parse(reply).get<std::map<std::string, std::string>>()) {
      save.why_full[name] = why;
      save.cut = false;
    }
  }
  return OkStatus();
}

// Runs the rest of a save: every server writes its parts, and server 0 then the manifest.
StatusOr<SaveResult> Coordinator::FinishSave(Save& save) {
  ASSIGN_OR_RETURN(const auto shares, save.session->RunOnAll({}));
  ASSIGN_OR_RETURN(const SavedVariables variables, JoinShares(shares));
  SaveResult result{.bytes_written = save.options.attachment ? save.options.attachment->size() : 0,
                    .partial_writes = save.partial_writes};
  for (const auto& [name, variable] : variables) {
    for (const Part& part : variable.layers[0].parts) {
      result.rows_written += part.erased() ? 0 : part.rows;
      result.bytes_written += part.file.bytes;
    }
    if (!save.options.incremental || save.bases.contains(name)) continue;
    save.why_full.try_emplace(name, "the directory had no save of it");
    result.fallbacks.push_back(
        fmt::format("\"{}\" was saved in full: {}", name, save.why_full[name]));
  }
  save.session->PassPointOfNoReturn();
  const auto committed = save.session->RunOnFirst(
      {.json = Encode(variables).dump(), .attachment = std::move(save.options.attachment)});
  RETURN_IF_ERROR(
      WithContext(committed.status(), "the directory holds either the old save or the new one"));
  return result;
}

StatusOr<Store::PendingSave> Coordinator::StartSave(std::optional<std::string_view> name,
                                                    const std::string& directory,
                                                    const SaveOptions& options) {
  if (name) RETURN_IF_ERROR(CheckName(*name));
  if (options.attachment && options.attachment->size() > kMaxAttachmentBytes) {
    return InvalidArgument("an attachment may have {} MiB at most", kMaxAttachmentBytes / kMiB);
  }
  if (options.min_score && !(options.weights_only && std::isfinite(*options.min_score)))
    return InvalidArgument("min_score must be finite, and goes only with weights_only");
  if (options.dtype && (!options.weights_only || *options.dtype > DType::kInt8))
    return InvalidArgument("a save takes a dtype only with weights_only");
  auto save =
      std::make_unique<Save>(Save{.name = std::optional<std::string>(name), .options = options});
  ASSIGN_OR_RETURN(save->ticket, TakeTicket());
  // A retry saves in full the variables whose increments were refused, so the loop ends.
  while (!save->cut) {
    RETURN_IF_ERROR(WithView([&](const ViewPtr& view) {
      save->session = std::make_unique<JobSession>(servers_, view, options.progress);
      const Status status =
          save->session->EndWith(CatchBadJson([&] { return CutSave(*save, directory); }));
      if (!status.ok() || !save->cut) save->session.reset();
      return status;
    }));
  }
  return std::async(std::launch::async, [save = std::move(save)]() -> StatusOr<SaveResult> {
    StatusOr<SaveResult> result;
    const Status status =
        save->session->EndWith(CatchBadJson([&] { return (result = FinishSave(*save)).status(); }));
    save->session.reset();
    save->ticket.reset();
    // The instant that the caller was promised has passed, so the save cannot start over.
    return status.ok() ? result : UnlessStale(status, absl::StatusCode::kAborted);
  });
}

Status Coordinator::DeleteSave(const std::string& directory) {
  ASSIGN_OR_RETURN(const Ticket ticket, TakeTicket());
  return WithView(
      [&](const ViewPtr& view) {
        return JobSession(servers_, view).Start({{"job", "delete_save"}}, directory).status();
      },
      IfLost::kProceed);
}

}  // namespace sparsekv
