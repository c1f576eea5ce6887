#include "engine/job/job_session.h"

#include <unistd.h>
#include <nlohmann/json.hpp>

#include <array>
#include <numeric>

#include "base/interrupt.h"
#include "base/s3/url.h"

namespace sparsekv {
namespace {

using Action = PhaseRequest::Action;

constexpr int kRenewalsPerLease = 5;

// How this process appears in the servers' logs.
std::string ClientName() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} of user {} on {}", getpid(), getuid(),
                     IsUtf8(host.data()) ? host.data() : "?");
}

}  // namespace

Json Parse(const JobMessage& reply) {
  StatusOr<Json> json = ParseJson(reply.json);
  if (!json.ok()) throw std::invalid_argument(std::string(json.status().message()));
  return *std::move(json);
}

JobSession::JobSession(Participants& servers, ViewPtr view, ProgressCallback progress)
    : servers_(servers),
      view_(std::move(view)),
      progress_(std::move(progress)),
      rows_done_(count()),
      phases_(count()) {
  lease_renewer_.emplace(servers_.lease() / kRenewalsPerLease,
                         [this] { Tell(0, count(), Action::kKeepAlive, std::nullopt); });
}

JobSession::~JobSession() {
  // Server 0 ends last. It lets the next job in, and deletes the parts of a failed save, so the
  // other servers must have stopped by then.
  Tell(1, count(), Action::kEnd, JobMessage{why_ended_});
  Tell(0, 1, Action::kEnd, JobMessage{why_ended_});
}

void JobSession::Tell(size_t begin, size_t end, Action action,
                      const std::optional<JobMessage>& why) {
  std::vector<PhaseRequest> requests;
  for (size_t server = begin; server < end; ++server) {
    if (phases_[server] != 0) requests.push_back({server, id_, 0, action, why});
  }
  // A server that misses the request ends the job when its lease expires.
  if (!requests.empty()) servers_.RunPhase(*view_, std::move(requests)).IgnoreError();
}

Status JobSession::EndWith(Status outcome) {
  if (!outcome.ok()) why_ended_ = MessageOf(outcome);
  return outcome;
}

JobSession::Commands JobSession::For(size_t begin, size_t end, const JobMessage& command) {
  Commands commands;
  for (size_t server = begin; server < end; ++server) commands[server] = command;
  return commands;
}

JobMessage JobSession::FirstCommand(Json request, const std::string& path) const {
  request.update(
      {{"servers", count()}, {"lease_ms", servers_.lease().count()}, {"client", ClientName()}});
  return {request.dump(), path};
}

StatusOr<JobSession::Replies> JobSession::Start(Json request, const std::string& path) {
  // Servers log the path, and one that is refused here may have credentials in it.
  if (S3Url::Matches(path)) RETURN_IF_ERROR(S3Url::Parse(path).status());
  const JobMessage command = FirstCommand(std::move(request), path);
  ASSIGN_OR_RETURN(Replies replies, RunOnFirst(command));
  ASSIGN_OR_RETURN(Replies others, RunOnOthers(command));
  std::ranges::move(others, std::back_inserter(replies));
  return replies;
}

StatusOr<JobSession::Replies> JobSession::StartOn(size_t server, Json request) {
  return Run(For(server, server + 1, FirstCommand(std::move(request), "")));
}

StatusOr<JobSession::Replies> JobSession::Run(Commands commands) {
  if (cancellable_) return Poll(std::move(commands));
  const auto never = [] { return false; };
  const InterruptScope uninterrupted(never);
  return Poll(std::move(commands));
}

StatusOr<JobSession::Replies> JobSession::Poll(Commands commands) {
  Commands answered;
  std::vector<PhaseRequest> requests;
  for (auto& [server, command] : commands)
    requests.push_back({server, id_, phases_[server]++, Action::kRun, std::move(command)});
  while (!requests.empty()) {
    ASSIGN_OR_RETURN(std::vector<PhaseReply> replies,
                     servers_.RunPhase(*view_, std::exchange(requests, {})));
    auto reply = replies.begin();
    for (const auto& [server, sent] : commands) {
      if (answered.contains(server)) continue;
      rows_done_[server] = reply->rows_done;
      if (std::optional<JobMessage>& message = (reply++)->message) {
        if (message->receipt) view_->receipts[server]->Keep(*message->receipt);
        answered[server] = *std::move(message);
      } else {
        requests.push_back({server, id_, phases_[server] - 1});
      }
    }
    const uint64_t rows = std::accumulate(rows_done_.begin(), rows_done_.end(), uint64_t{0});
    if (cancellable_ && progress_ && !progress_(rows))
      return absl::CancelledError("cancelled by the caller");
    RETURN_IF_ERROR(CheckInterrupt());
  }
  Replies replies;
  for (auto& [server, message] : answered) replies.push_back(std::move(message));
  return replies;
}

}  // namespace sparsekv
