#include "engine/job/settle.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <thread>

#include "engine/job/job_session.h"

namespace sparsekv {
namespace {

using Standings = std::vector<Standing>;

// Servers answer at slightly different times, so a round can catch another client's change half
// way. Under a steady stream of changes, a good share of the rounds still find them in step.
constexpr int kMaxRounds = 100;
// After this many rounds, some server is probably waiting for its disk.
constexpr int kRoundsWithoutPause = 5;
constexpr std::chrono::milliseconds kPause{2};

bool Has(const std::vector<uint64_t>& ids, uint64_t id) { return std::ranges::count(ids, id) != 0; }

bool SameRuns(const Standings& a, const Standings& b) {
  return std::ranges::equal(a, b, {}, &Standing::run, &Standing::run);
}

bool SameHistories(const Standings& a, const Standings& b) {
  return std::ranges::equal(a, b, [](const Standing& x, const Standing& y) {
    return x.cluster().HasSameHistory(y.cluster());
  });
}

// The first of the servers that have finished the most changes.
const Standing& Foremost(const Standings& servers) {
  return *std::ranges::max_element(servers, ClusterRecord::IsBehind, &Standing::cluster);
}

Status CheckOneCluster(const Participants& servers, const Standings& now, const View* known) {
  const Standing& foremost = Foremost(now);
  const uint64_t id = foremost.cluster().id;
  for (size_t i = 0; i < now.size(); ++i) {
    if (now[i].cluster().id == 0 || now[i].cluster().id == id) continue;
    return FailedPrecondition(
        "{} belongs to the cluster {}, and {} to another cluster, {}; check the addresses, and "
        "each server's --dir",
        servers.name(&foremost - now.data()), Hex(id), servers.name(i), Hex(now[i].cluster().id));
  }
  // Servers that all came back blank may have been founded anew. That is a loss, and no mix-up.
  if (known == nullptr || id == 0 || id == known->servers[0].cluster().id ||
      std::ranges::all_of(now, &Standing::began_blank))
    return OkStatus();
  return FailedPrecondition(
      "{} now belongs to another cluster, {}, and this client began with {}; check the server's "
      "--dir, or connect again",
      servers.name(&foremost - now.data()), Hex(id), Hex(known->servers[0].cluster().id));
}

// Whether some client has loaded all variables or accepted a loss since the known view.
bool RestoredSince(const Standing& server, const View& known) {
  const bool same_cluster = server.cluster().id == known.servers[0].cluster().id;
  return server.cluster().epoch > (same_cluster ? known.epoch : 1);
}

Status FindLoss(const Participants& servers, const Standings& now, const View* known) {
  const Standing& foremost = Foremost(now);
  if (known != nullptr && RestoredSince(foremost, *known)) {
    for (size_t i = 0; i < now.size(); ++i) {
      if (now[i].lacks_receipt && known->receipts[i]->MayPostdate(foremost.cluster().epoch)) {
        return LossOf(servers.name(i),
                      "another client gave its share up while this one wrote to a copy that was "
                      "cut off from etcd");
      }
    }
    known = nullptr;
  }
  const ClusterRecord before = known != nullptr ? known->servers[0].cluster() : ClusterRecord();
  const ClusterRecord& latest = foremost.cluster();
  for (size_t i = 0; i < now.size(); ++i) {
    const ClusterRecord& own = now[i].cluster();
    if (now[i].stands_in)
      return LossOf(servers.name(i), "it stands in for a share that has no copy in sync left");
    if (own.id != latest.id || (before.id != 0 && own.id != before.id))
      return LossOf(servers.name(i), "it came back without its data directory");
    if (!own.HasSameHistory(latest) || own.version < before.version) {
      return LossOf(servers.name(i),
                    fmt::format("it has gone back to version {} of the catalog, from {}",
                                own.version, std::max(latest.version, before.version)));
    }
    if (now[i].lacks_witness || (known != nullptr && now[i].lacks_receipt)) {
      return LossOf(servers.name(i),
                    "it has lost writes that it acknowledged, as after a power cut, a crash with "
                    "durability none, or a start from an old copy of its directory");
    }
    if (latest.id == 0 && now[i].variables != now[0].variables) {
      const bool first_has_fewer = now[0].variables < now[i].variables;
      return LossOf(servers.name(first_has_fewer ? 0 : i), "it lacks variables that others have");
    }
  }
  return OkStatus();
}

ViewPtr NewView(Standings now, const View* known, Status loss) {
  const auto view = std::make_shared<View>();
  const Standing& foremost = Foremost(now);
  const bool keeps_receipts = known != nullptr && !RestoredSince(foremost, *known);
  for (size_t i = 0; i < now.size(); ++i) {
    view->receipts.push_back(keeps_receipts && !foremost.exempt
                                 ? known->receipts[i]
                                 : std::make_shared<Receipts>(now[i].position));
  }
  view->epoch = std::max(foremost.cluster().epoch, keeps_receipts ? known->epoch : 0);
  view->loss = std::move(loss);
  view->servers = std::move(now);
  return view;
}

// What became of a change that a server has promised: true if it was decided, false if it never can
// be, and nothing while that is open. `seen_before` says that the promise was known before server 0
// was asked. Otherwise server 0 may have answered before the change began.
std::optional<bool> Verdict(const Standings& now, const Standing& server, uint64_t change,
                            bool seen_before) {
  const ClusterRecord& own = server.cluster();
  const Standing& first = now[0];
  if (own.last_change == change) return true;
  // A decision counts once server 0 has synced it, and server 0 keeps it open until then.
  if (Has(first.changes.open, change)) return std::nullopt;
  if (std::ranges::any_of(now, [&](const Standing& other) {
        return other.cluster().last_change == change && other.cluster().version > own.version;
      }))
    return true;
  // A server 0 that has lost its record cannot tell. The next load_all or accept_loss undoes the
  // change.
  const bool can_tell =
      own.id == 0 || (first.cluster().id == own.id && first.cluster().version >= own.version);
  return seen_before && can_tell ? std::optional(false) : std::nullopt;
}

// Returns whether there was any change to finish or undo.
StatusOr<bool> FinishChanges(Participants& servers, const Standings& before, const Standings& now) {
  // The real copy may yet return, and know better.
  if (std::ranges::any_of(now, &Standing::stands_in)) return false;
  bool any = false;
  for (size_t i = 0; i < now.size(); ++i) {
    for (const uint64_t change : now[i].changes.promised) {
      const bool seen_before = !before.empty() && Has(before[i].changes.promised, change);
      const std::optional<bool> decided = Verdict(now, now[i], change, seen_before);
      if (!decided) continue;
      any = true;
      const Status finished = FinishChange(servers, NewView(now, nullptr, {}), i, change, *decided);
      // A client that can only read waits for another to finish it.
      if (!IsStale(finished) && !absl::IsPermissionDenied(finished)) RETURN_IF_ERROR(finished);
    }
  }
  return any;
}

std::vector<Evidence> Gather(size_t count, const View* known, const Standings& before) {
  Sequences witnesses;
  for (const Standing& server : before) {
    const auto& [writer, sequence, servers] = server.witness;
    if (servers == count) witnesses[writer] = std::max(witnesses[writer], sequence);
  }
  std::vector<Evidence> evidence(count, {{}, witnesses});
  for (size_t i = 0; known != nullptr && i < count; ++i)
    evidence[i].receipts = known->receipts[i]->All();
  return evidence;
}

}  // namespace

Status LossOf(std::string_view server, std::string_view what_happened) {
  return DataLoss(
      "{} has lost rows: {}. Start it on its own directory, load a save with load_all, or call "
      "accept_loss to go on without those rows",
      server, what_happened);
}

Status FinishChange(Participants& servers, ViewPtr view, size_t server, uint64_t change,
                    bool commit) {
  JobSession session(servers, std::move(view));
  return session.StartOn(server, {{"job", "finish"}, {"change", change}, {"commit", commit}})
      .status();
}

StatusOr<ViewPtr> Settle(Participants& servers, const View* known) {
  Standings before;
  for (int round = 0; round < kMaxRounds; ++round) {
    ASSIGN_OR_RETURN(Standings now, servers.Greet(Gather(servers.count(), known, before)));
    if (std::ranges::any_of(now, &Standing::exempt)) {
      for (Standing& server : now) server.exempt = true;
      return NewView(std::move(now), nullptr, {});
    }
    RETURN_IF_ERROR(CheckOneCluster(servers, now, known));
    ASSIGN_OR_RETURN(const bool finished_any, FinishChanges(servers, before, now));

    // One round is enough if all is well and no server has restarted. Anything else must be seen
    // twice, and the second round also carries the witnesses.
    const bool no_promises = std::ranges::all_of(
        now, [](const Standing& server) { return server.changes.promised.empty(); });
    const bool familiar = now.size() == 1 || (known != nullptr && SameRuns(known->servers, now));
    const bool seen_twice = SameRuns(before, now) && !now[0].unsynced();
    if (!finished_any && (seen_twice || (familiar && no_promises))) {
      const Status loss = FindLoss(servers, now, known);
      if (loss.ok() ? InStep(now) : seen_twice && SameHistories(before, now))
        return NewView(std::move(now), known, loss);
    }
    before = std::move(now);
    if (round >= kRoundsWithoutPause) std::this_thread::sleep_for(kPause);
  }
  return Stale("some server has yet to finish a change of the catalog");
}

}  // namespace sparsekv
