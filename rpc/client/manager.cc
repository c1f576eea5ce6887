#include "rpc/client/manager.h"

#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/sizes.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds kSurveyTimeout{1000};
// Long enough for a server to try each of etcd's members.
constexpr milliseconds kManageTimeout{6000};
constexpr milliseconds kPatienceWithNewServers{3000};
constexpr size_t kMostServersAsked = 3;
// A new store has its rows in its log, and then in a recovery point too.
constexpr uint64_t kDiskBytesPerRowByte = 2;

}  // namespace

void Manager::Refresh() {
  // The router must not wait for a server that hangs.
  router_.Learn(map_);
  reports_ = Survey(map_, dial(), kSurveyTimeout);
  router_.Learn(map_);
}

bool Manager::IsServing(uint32_t share) const {
  const ServerId primary = map_.shares[share].primary;
  return Answers(primary) && reports_.at(primary)->stage == ServerReport::Stage::kServing &&
         reports_.at(primary)->term == map_.shares[share].term;
}

std::vector<ServerId> Manager::Available() const {
  std::vector<ServerId> available;
  for (const auto& [id, server] : map_.servers) {
    if (Answers(id) && reports_.at(id)->problem.empty()) available.push_back(id);
  }
  return map_.Staying(available);
}

StatusOr<v1::ManageReply> Manager::Ask(ServerId id, const v1::ManageRequest& request) const {
  if (!map_.servers.contains(id)) return Aborted("a server has left the cluster");
  const std::unique_ptr<Connection> server = dial()(map_.servers.at(id).address);
  v1::ManageReply reply;
  RETURN_IF_ERROR(WithContext(
      server->CallOnce(fmt::format("{}Manage", kMethodPrefix), request, reply, kManageTimeout),
      server->name()));
  return reply;
}

Status Manager::Change(v1::ManageRequest request) {
  request.set_cluster(map_.id);
  std::vector<ServerId> servers;
  // A resize's builders have answered more recently than the last Refresh.
  if (map_.resize) {
    for (const auto& builders : map_.resize->builders) servers.push_back(builders[0]);
  }
  for (const auto& [id, server] : map_.servers) {
    if (Answers(id) && !Contains(servers, id)) servers.push_back(id);
  }
  servers.resize(std::min(servers.size(), kMostServersAsked));
  Status failure = Unavailable("no server answers");
  for (const ServerId id : servers) {
    const StatusOr<v1::ManageReply> reply = Ask(id, request);
    if (reply.ok()) {
      ASSIGN_OR_RETURN(map_, ClusterMap::Decode(reply->map()));
      Refresh();
      return OkStatus();
    }
    failure = reply.status();
    if (!absl::IsUnavailable(failure) && !absl::IsDeadlineExceeded(failure)) break;
  }
  return failure;
}

Status Manager::ReadMap() {
  Refresh();
  v1::ManageRequest changes_nothing;
  changes_nothing.set_cancel(0);
  return Change(changes_nothing);
}

Status Manager::GatherServers(size_t wanted) {
  const Clock::time_point deadline = Clock::now() + kPatienceWithNewServers;
  while (Available().size() < wanted && Clock::now() < deadline) {
    std::this_thread::sleep_for(kInterruptInterval);
    RETURN_IF_ERROR(CheckInterrupt());
    RETURN_IF_ERROR(ReadMap());
  }
  return OkStatus();
}

Status Manager::CheckRoom(ServerId id, uint64_t row_bytes) const {
  ASSIGN_OR_RETURN(const v1::ManageReply reply, Ask(id, {}));
  const uint64_t needed = kDiskBytesPerRowByte * row_bytes;
  if (reply.free_bytes() >= needed) return OkStatus();
  return ResourceExhausted("server {} needs {} of disk for its new rows, and has {} free",
                           map_.servers.at(id).address, FormatSize(needed),
                           FormatSize(reply.free_bytes()));
}

Status Manager::Await(milliseconds timeout, std::string_view awaited,
                      absl::FunctionRef<StatusOr<bool>()> done) {
  for (const Clock::time_point deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    Refresh();
    ASSIGN_OR_RETURN(const bool is_done, done());
    if (is_done) return OkStatus();
    RETURN_IF_ERROR(CheckInterrupt());
    std::this_thread::sleep_for(kInterruptInterval);
  }
  return absl::DeadlineExceededError(
      fmt::format("waited {} s for {}", std::chrono::duration<double>(timeout).count(), awaited));
}

JobMessage ResizeCommand(std::string_view action, Json fields) {
  fields["do"] = action;
  return {fields.dump()};
}

StatusOr<uint64_t> StartResizeJob(JobSession& session, std::string_view kind) {
  ASSIGN_OR_RETURN(const auto sizes, session.Start({{"job", kind}}));
  uint64_t bytes = 0;
  for (const JobMessage& size : sizes) bytes += Parse(size).get<uint64_t>();
  return bytes;
}

}  // namespace sparsekv
