#include "rpc/replica/resize_job.h"

#include <absl/cleanup/cleanup.h>
#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "engine/job/change_plan.h"
#include "engine/job/cut.h"
#include "engine/save/variable_snapshot.h"
#include "engine/state/moved_rows.h"
#include "engine/state/timed_hold.h"
#include "rpc/client/builders.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// The job of a command that was killed ends within its lease, which is shorter.
constexpr std::chrono::seconds kPatienceWithEarlierJob{8};
constexpr std::chrono::seconds kPatienceWithMap{10};
// New jobs are refused for this long at a time, while the running ones end.
constexpr milliseconds kPatienceWithOtherJobs{200};
constexpr milliseconds kLongestRest{20};

// Not thread-safe. Each method serves one or more phases.
class ResizeJob {
 public:
  ResizeJob(const ResizeContext& context, Job& job)
      : context_(context), state_(context.store.state), job_(job) {}

  Status Run() {
    RETURN_IF_ERROR(Await(kPatienceWithEarlierJob, "another resize or drain is under way", [&] {
      return context_.membership.Change(
          [&](Membership& rules) { return rules.BeginResizeJob(job_.id()); });
    }));
    const absl::Cleanup give_up = [&] {
      context_.brake.SetLeast(0);
      context_.groups.ResumeMail();
      context_.membership.Change(&Membership::EndResizeJob);
    };
    ReportSize();
    for (;;) {
      ASSIGN_OR_RETURN(const Json command, job_.NextJson());
      const std::string action = command.at("do");
      if (action == "exclude") {
        job_.Reply({Json(job_.ExcludeOthers(kPatienceWithOtherJobs)).dump()});
      } else if (action == "round") {
        RETURN_IF_ERROR(BeginRound(command));
      } else if (action == "cut") {
        RETURN_IF_ERROR(Cut(command));
      } else if (action == "send") {
        RETURN_IF_ERROR(Send());
      } else if (action == "keep") {
        job_.Reply({Json(hold_ && hold_->Keep()).dump()});
      } else if (action == "log_mail") {
        RETURN_IF_ERROR(context_.groups.PauseAndLogMail());
        job_.Reply({});
      } else if (action == "seal") {
        RETURN_IF_ERROR(Seal());
      } else if (action == "release") {
        Release(command);
      } else {
        return InvalidArgument("unknown command {}", Quoted(action));
      }
    }
  }

 private:
  // What the builders have of a variable.
  struct Sent {
    std::weak_ptr<Table> table;
    uint32_t epoch = 0;
  };

  static Status OutOfOrder() { return InvalidArgument("the command is out of order"); }

  Status Await(milliseconds patience, std::string_view failure, absl::FunctionRef<bool()> done) {
    for (const Clock::time_point deadline = Clock::now() + patience; !done();) {
      if (Clock::now() > deadline) return FailedPrecondition("{}", failure);
      RETURN_IF_ERROR(job_.Progress(0));
      std::this_thread::sleep_for(milliseconds(10));
    }
    return OkStatus();
  }

  void ReportSize() {
    uint64_t bytes = 0;
    for (const VariablePtr& variable : state_.catalog().All()) {
      const KeyCount keys = variable->table->stats().keys;
      const RecordSizes sizes = variable->record_sizes();
      bytes += keys.rows * sizes.full_bytes + keys.waiting * sizes.short_bytes;
    }
    job_.Reply({Json(bytes).dump()});
  }

  // The builders' addresses come from etcd, and never from the client.
  Status FindBuilders() {
    ClusterMap map;
    RETURN_IF_ERROR(Await(kPatienceWithMap, "it cannot read the resize from etcd", [&] {
      map = context_.membership.Read(&Membership::map);
      return map.resize && map.resize->job == job_.id();
    }));
    const auto receive = [this](const v1::MoveRequest& request, const EncodedRecord& record) {
      return context_.next_copy.Receive(request, &record).status();
    };
    ASSIGN_OR_RETURN(
        builders_,
        Builders::Of(map, context_.dial, {context_.membership.Read(&Membership::self), receive}));
    return OkStatus();
  }

  Status BeginRound(const Json& command) {
    if (snapshot_) return OutOfOrder();
    if (!builders_) RETURN_IF_ERROR(FindBuilders());
    context_.brake.SetLeast(command.at("brake"));
    ASSIGN_OR_RETURN(snapshot_,
                     VariableSnapshot::Begin(state_.tiers(), Snapshot::Use::kSave,
                                             [&](uint64_t) { return job_.Progress(0); }));
    job_.Reply({});
    return OkStatus();
  }

  // Reports the variables, and which of them it would send in full or cannot send.
  Status Cut(const Json& command) {
    if (!snapshot_ || !snapshot_->variables().empty()) return OutOfOrder();
    VariableSnapshot& snapshot = *snapshot_;
    job_.Reply({});
    ASSIGN_OR_RETURN(AtCut cut, AwaitCut(context_.store, job_));
    if (const milliseconds time(command.at("hold_ms").get<uint32_t>()); time.count() != 0) {
      // The cut's own hold lets some writes through, and a lone server's cut has none.
      hold_.emplace(state_.HoldWrites(std::nullopt), time, [this] { job_.AdmitOthers(); });
    }
    RETURN_IF_ERROR(snapshot.PauseEviction([&](uint64_t) { return job_.Progress(0); }));
    CatalogEntries entries;
    state_.commit_order().WithCommitsPaused([&] {
      stamp_at_cut_ = state_.catalog().stamp();
      for (const VariablePtr& variable : state_.catalog().All()) {
        const Sent& sent = sent_[variable->name];
        snapshot.Add(variable, sent.table.lock() == variable->table ? sent.epoch + 1 : 0);
        entries[variable->name] = EntryOf(*variable);
      }
    });
    snapshot.Cut();
    Json report{{"cluster", Encode(state_.cluster())}, {"variables", Encode(entries)}};
    report["whole"] = report["stuck"] = Json::array();
    report["keys"] = Json::object();
    for (size_t i = 0; i < snapshot.sources().size(); ++i) {
      const Snapshot::Source& source = snapshot.sources()[i];
      const std::string& name = snapshot.variables()[i]->name;
      if (source.since == 0) report["whole"].push_back(name);
      if (source.since != 0 && !source.knows_erasures) report["stuck"].push_back(name);
      report["keys"][name] = source.keys.rows + source.keys.waiting;
    }
    job_.Reply({report.dump()});
    return OkStatus();
  }

  Status Send() {
    if (!snapshot_ || !builders_) return OutOfOrder();
    VariableSnapshot snapshot = *std::exchange(snapshot_, std::nullopt);
    Builders& builders = *builders_;
    const auto is_cancelled = [&] { return !job_.Progress(0).ok(); };
    const InterruptScope until_cancelled(is_cancelled);
    // The first round is the long one. It rests for half of the time while writes keep coming,
    // which leaves them the CPU and the network. Later rounds must outrun them.
    const bool is_first = !std::exchange(has_sent_, true);
    uint64_t position = 0;
    Clock::time_point rested_at = Clock::now();
    const auto send = [&](size_t share, const EncodedRecord& record) {
      RETURN_IF_ERROR(job_.Progress(0));
      const uint64_t latest = state_.commit_order().ledger().Latest().position;
      if (is_first && std::exchange(position, latest) != latest)
        std::this_thread::sleep_for(
            std::min<Clock::duration>(Clock::now() - rested_at, kLongestRest));
      rested_at = Clock::now();
      return builders.Send(share, record);
    };

    const Routes shares(PartitionRange(), builders.count());
    const std::span<const VariablePtr> variables = snapshot.variables();
    // A key may have been erased and then written again, so the erasures go first.
    for (size_t i = 0; i < variables.size(); ++i)
      RETURN_IF_ERROR(MoveErasures(*variables[i], snapshot.sources()[i].erased, shares, send));
    RETURN_IF_ERROR(snapshot.Read([&](size_t i, const Records& rows) -> Status {
      RETURN_IF_ERROR(MoveRows(*variables[i], rows, shares, send));
      return job_.Progress(rows.size());
    }));
    sent_.clear();
    for (size_t i = 0; i < variables.size(); ++i)
      sent_[variables[i]->name] = {snapshot.sources()[i].table, snapshot.sources()[i].epoch};
    job_.Reply({});
    return OkStatus();
  }

  // The ledger is read after the seal, so it has all that this primary will ever have acknowledged.
  Status Seal() {
    if (!hold_ || !hold_->Keep() || snapshot_) return OutOfOrder();
    if (!context_.membership.Change(&Membership::Seal))
      return Aborted("a primary has failed or given the resize up");
    if (state_.catalog().stamp() != stamp_at_cut_)
      return Aborted("a plain gRPC client has created or dropped a variable");
    job_.Reply({state_.commit_order().ledger().Export().dump()});
    return OkStatus();
  }

  // Ends a round that was not the last. The variables in "afresh" are sent whole in the next.
  void Release(const Json& command) {
    snapshot_.reset();
    hold_.reset();
    job_.AdmitOthers();
    for (const Json& name : command.at("afresh")) sent_.erase(name);
    job_.Reply({});
  }

  const ResizeContext& context_;
  StoreState& state_;
  Job& job_;
  std::optional<Builders> builders_;
  std::map<std::string, Sent> sent_;
  std::optional<VariableSnapshot> snapshot_;
  std::optional<TimedHold> hold_;
  uint64_t stamp_at_cut_ = 0;
  bool has_sent_ = false;
};

}  // namespace

Status RunResizeJob(const ResizeContext& context, Job& job) {
  return ResizeJob(context, job).Run();
}

}  // namespace sparsekv
