#include "engine/job/cut.h"

#include <nlohmann/json.hpp>

#include "base/logging.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using OpenWrites = std::map<uint64_t, SharedWrite>;  // By writer.

constexpr milliseconds kLongestHold{200};
constexpr std::chrono::seconds kPatienceWithWriter{10};
constexpr std::chrono::microseconds kPollWhileHolding{300};
constexpr milliseconds kPollWhileReleased{20};

JobMessage Command(std::string_view action, Json fields = Json::object()) {
  fields["cut"] = action;
  return {fields.dump()};
}

Sequences SequencesOf(const OpenWrites& writes) {
  Sequences sequences;
  for (const auto& [writer, write] : writes) sequences[writer] = write.sequence;
  return sequences;
}

// Holds the writes, and returns those that some server has logged and not all are known to have.
StatusOr<OpenWrites> Hold(JobSession& session, CutRules rules) {
  ASSIGN_OR_RETURN(const auto replies, session.RunOnAll(Command("hold")));
  std::vector<Standing> standings;
  OpenWrites open;
  std::map<std::pair<uint64_t, uint64_t>, uint32_t> copies;
  for (const JobMessage& reply : replies) {
    const Json report = Parse(reply);
    standings.push_back(DecodeStanding(report.at("standing")));
    for (const Json& entry : report.at("open_writes")) {
      const SharedWrite write = DecodeSharedWrite(entry);
      ++copies[{write.writer, write.sequence}];
      if (write.sequence >= open[write.writer].sequence) open[write.writer] = write;
    }
  }
  if (rules.in_step && !InStep(standings))
    return Stale("some server has yet to finish an earlier change");
  std::erase_if(open, [&](const auto& entry) {
    const SharedWrite& write = entry.second;
    return copies[{write.writer, write.sequence}] >= write.servers;
  });
  return open;
}

// Lets the open writes through, and removes each once all of its servers have it. It asks at least
// once, and then until `deadline`.
Status Drain(JobSession& session, OpenWrites& open, Clock::time_point deadline,
             Clock::duration pause) {
  while (!open.empty()) {
    ASSIGN_OR_RETURN(const auto replies,
                     session.RunOnAll(Command("drain", {{"writes", SequencesOf(open)}})));
    std::vector<Sequences> logged;
    logged.reserve(replies.size());
    for (const JobMessage& reply : replies) logged.push_back(Parse(reply));
    std::erase_if(open, [&](const auto& entry) {
      const auto& [writer, write] = entry;
      uint32_t copies = 0;
      for (Sequences& last : logged) {
        // A writer begins a write only when all servers have acknowledged its last.
        if (last[writer] > write.sequence) return true;
        copies += last[writer] == write.sequence ? 1 : 0;
      }
      return copies >= write.servers;
    });
    if (open.empty() || Clock::now() >= deadline) break;
    std::this_thread::sleep_for(pause);
  }
  return OkStatus();
}

// Returns with the writes held. The result lists those that are still half done.
StatusOr<OpenWrites> HoldAndDrain(JobSession& session, CutRules rules) {
  const Clock::time_point give_up_at = Clock::now() + kPatienceWithWriter;
  OpenWrites given_up;
  for (;;) {
    const bool last_try = !rules.drain || Clock::now() >= give_up_at;
    ASSIGN_OR_RETURN(OpenWrites open, Hold(session, rules));
    OpenWrites awaited = open;
    std::erase_if(awaited, [&](const auto& entry) { return given_up.contains(entry.first); });
    if (rules.drain)
      RETURN_IF_ERROR(Drain(session, awaited, Clock::now() + kLongestHold, kPollWhileHolding));
    if (last_try) {
      RETURN_IF_ERROR(Drain(session, open, {}, {}));
      return open;
    }
    if (awaited.empty()) return awaited;
    // Some writer is slow or dead. Training goes on while we wait for it.
    RETURN_IF_ERROR(session.RunOnAll(Command("release")).status());
    RETURN_IF_ERROR(Drain(session, awaited, give_up_at, kPollWhileReleased));
    given_up = std::move(awaited);
  }
}

void WarnOfPartialWrites(size_t count) {
  LogMessage(
      LogLevel::kWarning,
      fmt::format("going on without {} write{} that reached only some servers, after waiting "
                  "{} s; a client must have died or given up in the middle",
                  count, count == 1 ? "" : "s", kPatienceWithWriter.count()));
}

}  // namespace

StatusOr<CutOutcome> MakeCut(JobSession& session, CutRules rules, Json command) {
  OpenWrites partial;
  // On one server, every write is whole.
  if (session.count() > 1) {
    RETURN_IF_ERROR(session.RunOnFirst(Command("turn")).status());
    ASSIGN_OR_RETURN(partial, HoldAndDrain(session, rules));
  }
  if (rules.drain && !partial.empty()) WarnOfPartialWrites(partial.size());
  command.update({{"partial_writes", SequencesOf(partial)}, {"drained", rules.drain}});
  ASSIGN_OR_RETURN(auto replies, session.RunOnAll(Command("now", std::move(command))));
  return CutOutcome{std::move(replies), partial.size()};
}

StatusOr<AtCut> AwaitCut(const JobContext& context, Job& job) {
  RetryLedger& ledger = context.state.commit_order().ledger();
  AtCut cut;
  for (;;) {
    ASSIGN_OR_RETURN(const Json command, job.NextJson());
    const std::string action = command.at("cut");
    Json reply = Json::object();
    // Server 0's turn orders the cuts. The others' turns keep a cut from overtaking an earlier one
    // that server 0 has already finished.
    if (!cut.turn && (action == "turn" || action == "hold")) {
      ASSIGN_OR_RETURN(cut.turn, context.changes.TakeTurnToCut([&] { return job.Progress(0); }));
    }
    if (action == "hold") {
      cut.hold = context.state.HoldWrites(std::nullopt);
      reply["standing"] = Encode(StandingOf(context.state, context.changes, {}));
      Json& open = reply["open_writes"] = Json::array();
      for (const SharedWrite& write : ledger.OpenWrites()) open.push_back(Encode(write));
    } else if (action == "drain") {
      Sequences writes = command.at("writes");
      if (cut.hold) cut.hold->LetThrough(writes);
      for (auto& [writer, sequence] : writes) sequence = ledger.LastSequence(writer);
      reply = writes;
    } else if (action == "release") {
      cut.hold.reset();
    } else if (action != "turn") {
      cut.command = command.dump();
      cut.partial_writes = command.at("partial_writes").get<Sequences>();
      if (!command.at("drained")) return cut;
      // Later cuts need not wait again for a writer that is gone.
      ledger.CloseOpenWrites(cut.partial_writes);
      if (!cut.partial_writes.empty() && context.server_index == 0)
        WarnOfPartialWrites(cut.partial_writes.size());
      return cut;
    }
    job.Reply({reply.dump()});
  }
}

}  // namespace sparsekv
