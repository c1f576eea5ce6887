// The client's side of a resize. docs/architecture.md shows its steps, and says why they are safe.
#include <nlohmann/json.hpp>

#include <set>

#include "base/interrupt.h"
#include "engine/job/change_plan.h"
#include "engine/job/cut.h"
#include "engine/state/moved_rows.h"
#include "rpc/client/builders.h"
#include "rpc/client/manager.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using Names = std::set<std::string>;

// After a round that is this short, the next one is tried with the writes held.
constexpr milliseconds kShortRound{250};
// A round that has not shrunk to this fraction of the last one makes the primaries brake harder.
constexpr double kUsefulShrinking = 0.7;
constexpr int kHardestBrake = 3;
// Well below a client's default timeout.
constexpr milliseconds kLongestHold{10'000};
constexpr int kMostSkippedRounds = 3;
// Training waits for the builders' last answers, so a builder that hangs must not be waited for
// long.
constexpr milliseconds kLastSettleTimeout{5000};

// The primaries' reports of one cut.
struct CutReport {
  Holdings catalog;
  std::map<std::string, uint64_t> keys;
  Names whole;   // The variables that every primary is about to send in full.
  Names afresh;  // Those that some primary cannot send as the others would.
};

CutReport JoinReports(const JobSession::Replies& replies) {
  CutReport cut;
  std::vector<Holdings> holdings;
  Names increments;
  for (const JobMessage& reply : replies) {
    const Json report = Parse(reply);
    holdings.push_back(
        {DecodeCluster(report.at("cluster")), DecodeEntries(report.at("variables"))});
    const Names whole = report.at("whole");
    for (const auto& [name, keys] : report.at("keys").items()) {
      cut.keys[name] += keys.get<uint64_t>();
      (whole.contains(name) ? cut.whole : increments).insert(name);
    }
    cut.afresh.merge(report.at("stuck").get<Names>());
  }
  std::ranges::set_intersection(cut.whole, increments, std::inserter(cut.afresh, cut.afresh.end()));
  cut.catalog = Reference(holdings);
  return cut;
}

// Fills the builders' stores, until they are the same as the sealed primaries'. Not thread-safe.
class RowMover {
 public:
  RowMover(JobSession& session, Builders builders, milliseconds timeout)
      : session_(session), builders_(std::move(builders)), timeout_(timeout) {}

  Status Run() {
    RETURN_IF_ERROR(builders_.Settle(nullptr, timeout_).status());
    for (Clock::time_point give_up_at = Clock::time_point::max(); Clock::now() < give_up_at;) {
      RETURN_IF_ERROR(BeginRound());
      ASSIGN_OR_RETURN(const milliseconds hold, ChooseHold());
      const Clock::time_point began = Clock::now();
      ASSIGN_OR_RETURN(const Outcome outcome, FinishRound(hold));
      if (outcome == Outcome::kSealed) return OkStatus();
      RETURN_IF_ERROR(outcome == Outcome::kSent ? NoteSent(Clock::now() - began) : NoteSkipped());
      give_up_at = std::min(give_up_at, Clock::now() + kLongestRearrangement);
    }
    return Aborted("saves, loads or slow servers left no moment to switch in {} hours",
                   kLongestRearrangement.count());
  }

 private:
  enum class Outcome : uint8_t {
    kSkipped,  // Nothing was sent, and the next round sends some variables whole.
    kSent,
    kSealed,
  };

  // Server 0 goes first, as in a save, so that all servers take their snapshots in one order.
  Status BeginRound() {
    const JobMessage command = ResizeCommand("round", {{"brake", brake_}});
    RETURN_IF_ERROR(session_.RunOnFirst(command).status());
    return session_.RunOnOthers(command).status();
  }

  // Returns how long this round may hold the writes, or 0 if it will not be the last.
  StatusOr<milliseconds> ChooseHold() {
    if (!last_round_ || (*last_round_ > kShortRound && can_shrink_)) return milliseconds();
    const milliseconds last = std::chrono::ceil<milliseconds>(*last_round_);
    ASSIGN_OR_RETURN(const auto alone, session_.RunOnFirst(ResizeCommand("exclude", {})));
    if (Parse(alone[0]).get<bool>()) return std::min(2 * last + kShortRound, kLongestHold);
    // While a save or a load runs, there is no point in slowing training.
    brake_ = 0;
    return milliseconds();
  }

  Status NoteSent(Clock::duration took) {
    const bool stalled =
        last_round_ && took > kShortRound && took > kUsefulShrinking * *last_round_;
    can_shrink_ = !stalled || brake_ < kHardestBrake;
    if (stalled) brake_ = std::min(brake_ + 1, kHardestBrake);
    last_round_ = took;
    if (can_shrink_ || took <= kLongestHold) return OkStatus();
    return Aborted("training changes rows faster than they can be sent; slow it down or pause it");
  }

  Status NoteSkipped() {
    last_round_.reset();
    if (++skipped_rounds_ <= kMostSkippedRounds) return OkStatus();
    return Aborted(
        "rows are erased faster than the servers can note it; shrink less often meanwhile");
  }

  // The round is the last if the primaries can send their rows within `hold`, with writes held.
  StatusOr<Outcome> FinishRound(milliseconds hold) {
    RETURN_IF_ERROR(session_.RunOnAll(ResizeCommand("cut", {{"hold_ms", hold.count()}})).status());
    ASSIGN_OR_RETURN(const CutOutcome made,
                     MakeCut(session_, {.drain = hold.count() != 0}, Json::object()));
    const CutReport cut = JoinReports(made.replies);
    if (cut.afresh.empty()) {
      RETURN_IF_ERROR(UpdateCatalog(cut));
      RETURN_IF_ERROR(session_.RunOnAll(ResizeCommand("send", {})).status());
      ASSIGN_OR_RETURN(const auto held, session_.RunOnAll(ResizeCommand("keep", {})));
      if (std::ranges::all_of(held, [](const auto& reply) { return Parse(reply) == true; })) {
        RETURN_IF_ERROR(Seal(cut));
        return Outcome::kSealed;
      }
    }
    RETURN_IF_ERROR(session_.RunOnAll(ResizeCommand("release", {{"afresh", cut.afresh}})).status());
    RETURN_IF_ERROR(builders_.Settle(nullptr, timeout_).status());
    return cut.afresh.empty() ? Outcome::kSent : Outcome::kSkipped;
  }

  // Gives the builders the variables of the cut.
  Status UpdateCatalog(const CutReport& cut) {
    Json edits = Json::array();
    for (const auto& [name, entry] : built_) {
      if (!cut.catalog.variables.contains(name)) edits.push_back(DropEdit(name));
    }
    for (const auto& [name, entry] : cut.catalog.variables) {
      if (cut.whole.contains(name)) {
        edits.push_back(CreateEdit(name, entry.spec));
        edits.back().update(
            {{"stored_seed", Hex(entry.stored_seed)}, {"made_by", Hex(entry.made_by)}});
      } else if (built_[name].spec != entry.spec) {
        edits.push_back(ConfigureEdit(name, entry.spec));
      }
    }
    built_ = cut.catalog.variables;
    if (edits.empty()) return OkStatus();
    const EncodedRecord record({}, EncodeChange(0, edits), {});
    for (size_t share = 0; share < builders_.count(); ++share)
      RETURN_IF_ERROR(builders_.Send(share, record));
    return OkStatus();
  }

  // A new epoch makes the clients' receipts start afresh.
  ClusterRecord NextRecord(ClusterRecord record) const {
    ++record.epoch;
    ++record.version;
    record.last_change = session_.id();
    record.shares.clear();
    for (uint32_t share = 0; share < builders_.count(); ++share)
      record.shares.push_back({PartitionRange().Piece(share, builders_.count()), RandomId()});
    return record;
  }

  Status Seal(const CutReport& cut) {
    ASSIGN_OR_RETURN(const auto replies, session_.RunOnAll(ResizeCommand("seal", {})));
    std::vector<Json> ledgers;
    ledgers.reserve(replies.size());
    for (const JobMessage& reply : replies) ledgers.push_back(Parse(reply));
    std::map<std::string, Counters> counters;
    for (const auto& [name, entry] : cut.catalog.variables) counters[name] = entry.counters;
    const EncodedRecord last(
        {},
        EncodeMovedState(counters, RetryLedger::Merge(ledgers), NextRecord(cut.catalog.cluster)),
        {});
    ASSIGN_OR_RETURN(const auto built, builders_.Settle(&last, kLastSettleTimeout, RandomId()));

    // The old stores are about to be deleted, so first make sure that nothing is missing.
    for (size_t copy = 0; copy < built[0].size(); ++copy) {
      std::map<std::string, uint64_t> keys;
      bool same_logs = true;
      for (const std::vector<v1::MoveReply>& share : built) {
        same_logs &= share.at(copy).position() == share[0].position();
        for (const auto& [name, count] : share.at(copy).keys()) keys[name] += count;
      }
      if (!same_logs || keys != cut.keys) return DataLoss("the new stores differ from the old");
    }
    return OkStatus();
  }

  JobSession& session_;
  Builders builders_;
  const milliseconds timeout_;
  std::optional<Clock::duration> last_round_;
  bool can_shrink_ = true;  // Whether later rounds may be shorter than that.
  int brake_ = 0;
  int skipped_rounds_ = 0;
  CatalogEntries built_;  // The variables that the builders have.
};

Status CheckEnoughServers(const Manager& manager, uint32_t count, uint32_t copies) {
  const size_t needed = size_t{count} * copies;
  const size_t available = manager.Available().size();
  if (available >= needed) return OkStatus();
  return FailedPrecondition(
      "{} shares of {} {} need {} servers, and the cluster has {} that answer; start {} more",
      count, copies, copies == 1 ? "copy" : "copies", needed, available, needed - available);
}

Status MoveAndCommit(Manager& manager, JobSession& session, uint64_t bytes, milliseconds timeout) {
  const ClusterMap map = manager.map();
  if (!map.resize || map.resize->job != session.id()) return Stale("a primary has changed");
  for (const std::vector<ServerId>& share : map.resize->builders) {
    for (const ServerId id : share)
      RETURN_IF_ERROR(manager.CheckRoom(id, bytes / map.resize->builders.size()));
  }
  ASSIGN_OR_RETURN(Builders builders, Builders::Of(map, manager.dial(), {}));
  RETURN_IF_ERROR(RowMover(session, std::move(builders), timeout).Run());
  // The primaries stay sealed until the map says how the resize has ended.
  v1::ManageRequest commit;
  commit.set_commit(map.resize->layout);
  return manager.Change(commit);
}

Status ChangeCount(Manager& manager, JobSession& session, uint64_t bytes,
                   const v1::ManageRequest& begin, milliseconds timeout) {
  RETURN_IF_ERROR(manager.Change(begin));
  const uint64_t layout = manager.map().resize.value_or(ClusterMap::Resize()).layout;
  const Status moved =
      CatchBadJson([&] { return MoveAndCommit(manager, session, bytes, timeout); });
  if (moved.ok()) return moved;
  // This also finds out whether a commit whose answer was lost has been made.
  v1::ManageRequest cancel;
  cancel.set_cancel(layout);
  const bool knows = manager.Change(cancel).ok();
  if (knows && layout != 0 && manager.map().layout == layout) return OkStatus();
  return WithContext(moved, knows ? "the resize was given up, and the cluster is as it was"
                                  : "the resize failed, and the cluster is whole in either layout");
}

// The servers themselves add and drop copies, as they do after a failure.
Status ChangeCopies(Manager& manager, uint32_t copies, uint64_t bytes,
                    const ProgressCallback& progress) {
  const ClusterMap before = manager.map();
  for (const ServerId id : manager.Available()) {
    if (copies > before.copies && !before.ShareOf(id))
      RETURN_IF_ERROR(manager.CheckRoom(id, bytes / before.shares.size()));
  }
  v1::ManageRequest request;
  request.set_copies(copies);
  RETURN_IF_ERROR(manager.Change(request));
  const Status status = manager.Await(kLongestRearrangement, "the copies", [&]() -> StatusOr<bool> {
    if (progress && !progress(0)) return absl::CancelledError("cancelled by the caller");
    const ClusterMap& map = manager.map();
    RETURN_IF_ERROR(manager.GatherServers(map.shares.size() * copies));
    RETURN_IF_ERROR(CheckEnoughServers(manager, map.shares.size(), copies));
    return std::ranges::all_of(map.shares, [&](const ClusterMap::Share& share) {
      return map.Staying(share.in_sync).size() == copies;
    });
  });
  request.set_copies(before.copies);
  if (!status.ok()) manager.Change(request).IgnoreError();
  return status;
}

}  // namespace

Status Resize(Cluster& cluster, const ViewPtr& view, const Client::ResizeOptions& options) {
  if (options.count == 0 || options.count > kPartitions || options.copies == 0 ||
      options.copies > kMaxCopies) {
    return InvalidArgument("a cluster may have 1 to {} shares, and each 1 to {} copies",
                           kPartitions, kMaxCopies);
  }
  Manager manager(*cluster.router());
  {
    JobSession session(cluster, view, options.progress);
    ASSIGN_OR_RETURN(const uint64_t bytes, StartResizeJob(session, "resize"));
    RETURN_IF_ERROR(session.EndWith(manager.ReadMap()));
    const uint32_t count = options.count.value_or(cluster.count());
    const uint32_t copies = options.copies.value_or(manager.map().copies);
    RETURN_IF_ERROR(session.EndWith(manager.GatherServers(size_t{count} * copies)));
    RETURN_IF_ERROR(session.EndWith(CheckEnoughServers(manager, count, copies)));
    v1::ManageRequest begin;
    begin.mutable_begin()->set_job(session.id());
    begin.mutable_begin()->set_count(count);
    begin.mutable_begin()->set_copies(copies);
    for (const ServerId id : manager.Available()) begin.mutable_begin()->add_available(id);
    RETURN_IF_ERROR(session.EndWith(
        count == cluster.count() ? ChangeCopies(manager, copies, bytes, options.progress)
                                 : ChangeCount(manager, session, bytes, begin, cluster.timeout())));
  }
  return manager.Await(cluster.timeout(), "the resized cluster's primaries", [&] {
    for (uint32_t share = 0; share < manager.map().shares.size(); ++share) {
      if (!manager.IsServing(share)) return false;
    }
    return true;
  });
}

}  // namespace sparsekv
