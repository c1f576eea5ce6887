#include "engine/job/coordinator.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/hash.h"
#include "base/interrupt.h"
#include "engine/save/save_directory.h"
#include "engine/variable/catalog.h"

namespace sparsekv {
namespace {

// A load must read every layer of a save, so at this many the next save is a full one.
constexpr size_t kMaxLayers = 16;
// No job has this id, so a request to end it does nothing.
constexpr uint64_t kNoJob = 0;

using Messages = std::vector<JobMessage>;

// Throws on bad JSON, so call it inside CatchBadJson.
Json Parse(std::string_view reply) {
  StatusOr<Json> json = ParseJson(reply);
  if (!json.ok()) throw std::invalid_argument(std::string(json.status().message()));
  return *std::move(json);
}

// Each server reports the rows that it saved of each variable. This merges the reports into one.
StatusOr<SavedVariables> JoinShares(const Messages& replies) {
  SavedVariables joined = DecodeVariables(Parse(replies[0].json));
  for (size_t server = 1; server < replies.size(); ++server) {
    SavedVariables share = DecodeVariables(Parse(replies[server].json));
    const auto alike = [](const auto& a, const auto& b) {
      return a.first == b.first && a.second.spec == b.second.spec &&
             a.second.stored_seed == b.second.stored_seed;
    };
    if (!std::ranges::equal(joined, share, alike)) {
      return Aborted(
          "servers 0 and {} have different variables; one may have been created, dropped or loaded "
          "during the save",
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

// Checks, before a load is committed, that all servers read the same save, and that their rows add
// up to the count in its manifest.
Status CheckStaged(const Messages& replies) {
  std::vector<Json> reports;
  for (const JobMessage& reply : replies) reports.push_back(Parse(reply.json));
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

// Returns the partitions that each part's rows may land in, by the name of its file. It leaves out
// dense variables, whose keys change if they are loaded under another name.
std::map<std::string, PartitionRange> RangesOfParts(const Manifest& manifest) {
  std::map<std::string, PartitionRange> ranges;
  for (const auto& [name, variable] : manifest.variables) {
    if (variable.spec.shape) continue;
    for (const Layer& layer : variable.layers) {
      for (const Part& part : layer.parts) ranges[part.file.name] = part.partitions;
    }
  }
  return ranges;
}

// Computes the clock that a shrink gives the variable, from every server's report of its clock.
StatusOr<Counters> PlanClock(const Messages& replies, const ShrinkOptions& options) {
  Counters counters;
  uint64_t periods = 0;
  for (const JobMessage& reply : replies) {
    const Json report = Parse(reply.json);
    const int64_t clock = std::clamp<int64_t>(report.at("clock"), 0, kMaxClock);
    const int64_t origin = std::clamp<int64_t>(report.value("clock_origin", int64_t{0}), 0, clock);
    counters.clock = std::max(counters.clock, clock - origin);
    counters.clock_origin = std::max(counters.clock_origin, origin);
    counters.clock_is_set |= report.contains("clock_origin");
    periods = report.at("periods");
  }
  const int64_t before = counters.users_clock();
  if (counters.clock_is_set) RETURN_IF_ERROR(CheckClockJump(before, periods, options));
  const int64_t periods_passed = std::max(before, options.now.value_or(before + 1)) - before;
  // The first `now` that a user gives says nothing about how long ago the rows were written. So it
  // moves only the clock's origin, and no row gets older. The exception is a `now` just one period
  // ahead, which acts like a shrink without `now`.
  if (counters.clock_is_set || periods_passed == 1) {
    counters.clock += periods_passed;
  } else {
    counters.clock_origin += periods_passed;
  }
  counters.clock_is_set |= options.now.has_value();
  return counters;
}

}  // namespace

// Runs one job on every server, phase by phase. The destructor ends the job on each.
class Coordinator::JobSession {
 public:
  JobSession(Coordinator& owner, ProgressCallback progress, bool accept_loss)
      : owner_(owner), progress_(std::move(progress)), accept_loss_(accept_loss) {}

  ~JobSession() {
    // Errors are ignored: a server that misses this request ends the job when its lease expires.
    std::vector ends(count(), PhaseRequest{.job = id_, .action = PhaseRequest::Action::kEnd});
    if (server_0_ends_last_ && count() > 1) {
      std::vector<PhaseRequest> others = ends;
      others[0].job = kNoJob;
      owner_.servers_.RunPhase(std::move(others), true).IgnoreError();
      ends.resize(1);
    }
    owner_.servers_.RunPhase(std::move(ends), true).IgnoreError();
    const MutexLock lock(owner_.mutex_);
    --owner_.open_sessions_;
    owner_.session_ended_.notify_all();
  }

  size_t count() const { return owner_.servers_.count(); }
  void EndServer0Last() { server_0_ends_last_ = true; }

  // Starts a load of a save that only this process can read. Sends the manifest, and then each file
  // that it names, in one phase each. A server gets an empty file for a part with none of its rows.
  StatusOr<Messages> Upload(Json request, const std::string& path) {
    ASSIGN_OR_RETURN(const auto directory, SaveDirectory::Resolve(Files(), std::nullopt, path));
    ASSIGN_OR_RETURN(Manifest manifest, directory.Read());
    if (request.contains("source")) {
      const std::string source = request["source"];
      if (!manifest.variables.contains(source)) return NoSuchVariable(source, manifest.variables);
      manifest = {.variables = {{source, manifest.variables[source]}}};
    }
    request["upload"] = true;
    RETURN_IF_ERROR(Start(std::move(request)).status());
    RETURN_IF_ERROR(Next(JobMessage{.attachment = SealManifest(manifest)}, count()).status());
    const std::map<std::string, PartitionRange> ranges = RangesOfParts(manifest);
    for (const StoredFile& file : manifest.Contents()) {
      ASSIGN_OR_RETURN(const std::string bytes, directory.ReadFile(file));
      const auto range = ranges.find(file.name);
      std::vector<std::optional<JobMessage>> commands;
      for (uint32_t i = 0; i < count(); ++i) {
        const bool needed =
            range == ranges.end() || range->second.Overlaps(PartitionRange().Piece(i, count()));
        commands.emplace_back(JobMessage{.attachment = needed ? bytes : ""});
      }
      RETURN_IF_ERROR(Next(std::move(commands)).status());
    }
    return Next(JobMessage(), count());
  }

  StatusOr<Messages> Start(Json request, const std::string& path = "") {
    request["servers"] = count();
    return Next(JobMessage{request.dump(), path}, count());
  }

  // Runs the next phase on the first `servers` servers, with the same command for each.
  StatusOr<Messages> Next(const std::optional<JobMessage>& command, size_t servers) {
    return Next(std::vector(servers, command));
  }

  // Runs the next phase on one server for each command, and returns their replies. It polls until
  // all have replied, and meanwhile renews the leases of those that finished early.
  StatusOr<Messages> Next(std::vector<std::optional<JobMessage>> commands) {
    using Action = PhaseRequest::Action;
    const size_t servers = commands.size();
    Messages messages(servers);
    std::vector<PhaseRequest> requests(servers, {id_, phase_++, Action::kRun});

    for (size_t left = servers; left > 0;) {
      std::vector<PhaseRequest> sent = requests;
      for (size_t i = 0; i < servers; ++i)
        sent[i].command = std::exchange(commands[i], std::nullopt);
      ASSIGN_OR_RETURN(std::vector<PhaseReply> replies,
                       owner_.servers_.RunPhase(std::move(sent), accept_loss_));
      uint64_t rows = 0;
      for (size_t i = 0; i < replies.size(); ++i) {
        rows += replies[i].rows_done;
        if (requests[i].action != Action::kRun || !replies[i].message) continue;
        messages[i] = std::move(replies[i].message).value_or(JobMessage());
        requests[i].action = Action::kKeepAlive;
        --left;
      }
      if (progress_ && !progress_(rows)) return absl::CancelledError("cancelled by the caller");
      RETURN_IF_ERROR(CheckInterrupt());
    }
    return messages;
  }

  // Runs the last phase, which makes the job take effect. The caller can no longer cancel it.
  Status Commit(const JobMessage& command, size_t servers) {
    progress_ = nullptr;
    const auto never = [] { return false; };
    const InterruptScope uninterrupted(never);
    return Next(command, servers).status();
  }

  Status CommitEverywhere() {
    return WithContext(Commit({}, count()),
                       count() > 1
                           ? "the last phase may have reached only some servers; repeat the call"
                           : "in the last phase");
  }

 private:
  Coordinator& owner_;
  ProgressCallback progress_;
  const bool accept_loss_;
  const uint64_t id_ = RandomId();
  uint32_t phase_ = 0;
  bool server_0_ends_last_ = false;
};

struct Coordinator::Save {
  std::optional<std::string> name;
  SaveOptions options;
  std::unique_ptr<JobSession> session;
  // For each variable saved as an increment, the id of the layer that the increment follows.
  Json bases;
  // For each variable that must be saved in full, the reason.
  std::map<std::string, std::string> why_full;
  // Whether every server has made its cut.
  bool cut = false;
};

StatusOr<std::unique_ptr<Coordinator::JobSession>> Coordinator::OpenSession(
    const ProgressCallback& progress, bool accept_loss) {
  const MutexLock lock(mutex_);
  if (closed_) return FailedPrecondition("the store is closed");
  ++open_sessions_;
  return std::make_unique<JobSession>(*this, progress, accept_loss);
}

void Coordinator::Close() {
  MutexLock lock(mutex_);
  closed_ = true;
  session_ended_.wait(lock,
                      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return open_sessions_ == 0; });
}

// Runs a save's phases 0 and 1, up to the cut. If a server cannot write an increment of some
// variable, this leaves `save.cut` false and adds the variable to `save.why_full`.
Status Coordinator::CutSave(Save& save, const std::string& directory) {
  Json request{{"job", "save"}, {"weights_only", save.options.weights_only}};
  if (save.options.min_score) request["min_score"] = *save.options.min_score;
  if (save.name) request["name"] = *save.name;
  // When a failed save ends, server 0 deletes its parts. The other servers must have stopped
  // writing parts by then.
  save.session->EndServer0Last();
  ASSIGN_OR_RETURN(const Messages opened, save.session->Start(std::move(request), directory));
  save.bases = Json::object();
  const Json chains = save.options.incremental ? Parse(opened[0].json) : Json::object();
  for (const auto& chain : chains.items()) {
    if (chain.value().at("layers") >= kMaxLayers)
      save.why_full[chain.key()] = fmt::format("its save already had {} layers", kMaxLayers);
    if (!save.why_full.contains(chain.key())) save.bases[chain.key()] = chain.value().at("last");
  }
  ASSIGN_OR_RETURN(const Messages replies,
                   save.session->Next(JobMessage{save.bases.dump()}, save.session->count()));
  save.cut = true;
  for (const JobMessage& reply : replies) {
    for (const auto& [name, why] : Parse(reply.json).get<std::map<std::string, std::string>>()) {
      save.why_full[name] = why;
      save.cut = false;
    }
  }
  return OkStatus();
}

// Runs a save's phases 2 and 3: every server writes its parts, and server 0 then the manifest.
StatusOr<SaveResult> Coordinator::FinishSave(Save& save) {
  ASSIGN_OR_RETURN(const Messages shares, save.session->Next(std::nullopt, save.session->count()));
  ASSIGN_OR_RETURN(const SavedVariables variables, JoinShares(shares));
  SaveResult result{.bytes_written = save.options.attachment ? save.options.attachment->size() : 0};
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
  const Status committed = save.session->Commit(
      {.json = Encode(variables).dump(), .attachment = std::move(save.options.attachment)}, 1);
  RETURN_IF_ERROR(WithContext(committed, "the directory holds either the old save or the new one"));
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
  auto save =
      std::make_unique<Save>(Save{.name = std::optional<std::string>(name), .options = options});
  // A retry saves in full the variables whose increments were refused, so the loop ends.
  while (!save->cut) {
    save->session.reset();
    ASSIGN_OR_RETURN(save->session, OpenSession(options.progress));
    RETURN_IF_ERROR(CatchBadJson([&] { return CutSave(*save, directory); }));
  }
  return std::async(std::launch::async, [save = std::move(save)]() -> StatusOr<SaveResult> {
    StatusOr<SaveResult> result;
    const Status status = CatchBadJson([&] { return (result = FinishSave(*save)).status(); });
    save->session.reset();
    return status.ok() ? result : status;
  });
}

StatusOr<std::optional<std::string>> Coordinator::Load(std::optional<std::string_view> name,
                                                       const std::string& directory,
                                                       const LoadOptions& options) {
  Json request{{"job", "load"}, {"weights_only", options.weights_only}};
  if (name) {
    const std::string_view source = options.source.empty() ? *name : options.source;
    RETURN_IF_ERROR(CheckName(*name));
    RETURN_IF_ERROR(CheckName(source));
    request.update({{"name", *name}, {"source", source}});
  } else if (!options.source.empty()) {
    return InvalidArgument("a source names one variable, so it cannot go with loading all");
  }
  ASSIGN_OR_RETURN(const auto session, OpenSession(options.progress, /*accept_loss=*/!name));
  ASSIGN_OR_RETURN(Messages staged, options.upload ? session->Upload(std::move(request), directory)
                                                   : session->Start(std::move(request), directory));
  RETURN_IF_ERROR(CatchBadJson([&] { return CheckStaged(staged); }));
  RETURN_IF_ERROR(session->CommitEverywhere());
  return std::move(staged[0].attachment);
}

Status Coordinator::DeleteSave(const std::string& directory) {
  ASSIGN_OR_RETURN(const auto session, OpenSession(nullptr));
  return session->Start({{"job", "delete_save"}}, directory).status();
}

Status Coordinator::Configure(std::string_view name, VariableSpec spec,
                              const SpecChanges& changes) {
  if (changes.optimizer) spec.optimizer = *changes.optimizer;
  if (changes.admission) spec.admission = *changes.admission;
  if (changes.expiry) spec.expiry = *changes.expiry;
  RETURN_IF_ERROR(InVariable(Validate(spec), name));
  ASSIGN_OR_RETURN(const auto session, OpenSession(nullptr));
  RETURN_IF_ERROR(
      session->Start({{"job", "configure"}, {"name", name}, {"spec", EncodeSpec(spec)}}).status());
  return session->CommitEverywhere();
}

StatusOr<uint64_t> Coordinator::Shrink(std::string_view name, const ShrinkOptions& options) {
  RETURN_IF_ERROR(CheckName(name));
  RETURN_IF_ERROR(InVariable(CheckShrink(options), name));
  ASSIGN_OR_RETURN(const auto session, OpenSession(nullptr));
  ASSIGN_OR_RETURN(const Messages clocks, session->Start({{"job", "shrink"}, {"name", name}}));
  uint64_t dropped = 0;
  RETURN_IF_ERROR(CatchBadJson([&]() -> Status {
    const StatusOr<Counters> planned = PlanClock(clocks, options);
    RETURN_IF_ERROR(InVariable(planned.status(), name));
    const int64_t now = planned->users_clock();
    Json command{{"now", now}, {"min_norm", options.min_norm}};
    if (planned->clock_is_set) command["clock_origin"] = planned->clock_origin;
    const StatusOr<Messages> replies = session->Next(JobMessage{command.dump()}, session->count());
    RETURN_IF_ERROR(
        WithContext(replies.status(),
                    fmt::format("the shrink may be partly done; repeat it with now={}", now)));
    for (const JobMessage& reply : *replies)
      dropped += Parse(reply.json).at("dropped").get<uint64_t>();
    return OkStatus();
  }));
  return dropped;
}

}  // namespace sparsekv
