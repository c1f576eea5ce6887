// Fleet: runs this process as the server or the worker that its Role names.
#include "sparsekv/fleet.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/interrupt.h"
#include "base/logging.h"
#include "base/mutex.h"
#include "base/share_with_owner.h"
#include "base/system_limits.h"
#include "rpc/client/cluster.h"
#include "rpc/group/group_host.h"
#include "rpc/group/member.h"
#include "rpc/server/early_server.h"
#include "rpc/wire/addresses.h"

namespace sparsekv {
namespace {

std::string NameOf(Fleet::World world) {
  return world == Fleet::World::kWorkers   ? "workers"
         : world == Fleet::World::kServers ? "servers"
                                           : "all";
}

std::string AddressesOf(const Role& role) {
  return fmt::format("{}", fmt::join(role.servers, ","));
}

uint32_t ServersOnThisMachine(const Role& role) {
  return std::ranges::count_if(role.servers, [&](const std::string& address) {
    return OnSameMachine(address, role.servers[role.index]);
  });
}

// Lets a server find out whether other servers are recovering. Workers cannot connect meanwhile, so
// the server must not give up on them. Not thread-safe.
class PeerRecoveries {
 public:
  PeerRecoveries(const Role& role, const Client::Options& options)
      : interval_(std::min<std::chrono::milliseconds>(options.timeout / 4, kLongestInterval)),
        deadline_(options.timeout, {}) {
    // A server must run even if its client options, such as TLS files, are wrong. In that case
    // peers_ stays null, and Probe does nothing.
    if (role.servers.size() <= 1) return;
    if (auto servers = OpenConnections(AddressesOf(role), options); servers.ok())
      peers_ = std::make_unique<Cluster>(*std::move(servers), options.timeout);
  }

  // Call it often while no worker is alive. Once an interval it asks the servers, and blocks
  // briefly.
  void Probe() {
    if (!peers_ || Clock::now() < probe_at_) return;
    peers_->ProbeRecoveries();
    probe_at_ = Clock::now() + interval_;
    heard_ |= deadline_.Update(peers_->recovery_news());
  }
  bool MayHoldWorkersUp() const { return heard_ && Clock::now() < deadline_.end(); }

 private:
  using Clock = RecoveryDeadline::Clock;
  static constexpr std::chrono::seconds kLongestInterval{5};

  const std::chrono::milliseconds interval_;
  RecoveryDeadline deadline_;
  std::unique_ptr<Cluster> peers_;
  Clock::time_point probe_at_ = Clock::now() + interval_;
  bool heard_ = false;
};

class FleetProcess final : public Fleet {
 public:
  FleetProcess(Role role, Client::Options client)
      : role_(std::move(role)), client_options_(std::move(client)) {
    if (client_options_.token.empty()) client_options_.token = role_.token;
  }
  ~FleetProcess() override { LogIfError(FleetProcess::Stop(), "the fleet failed as it stopped"); }

  Status InitServer(LargeScaleKV::Options store, Server::Options server) override {
    const MutexLock lock(mutex_);
    if (!role_.is_server) return FailedPrecondition("this process is a worker, not a server");
    if (served_ || stopped_) return FailedPrecondition("this server has already been started");
    store.server_index = role_.index;
    store.server_count = role_.servers.size();
    if (server.listen.empty()) server.listen = role_.servers[role_.index];
    if (server.token.empty() && server.token_file.empty()) {
      server.token = client_options_.token;
      server.token_file = client_options_.token_file;
    }
    const auto served = std::make_shared<Served>();
    // The store and the server size themselves to this limit.
    RaiseOpenFileLimit();
    ASSIGN_OR_RETURN(served->server, EarlyServer::Listen(server));
    const Tuning tuning{.stores_on_machine = ServersOnThisMachine(role_),
                        .on_recovery = served->server->progress_callback()};
    ASSIGN_OR_RETURN(served->engine, Engine::Open(store, tuning));
    ASSIGN_OR_RETURN(served->groups, GroupHost::Of(*served->engine));
    RETURN_IF_ERROR(served->server->Serve(*served->engine));
    served_ = served;
    return OkStatus();
  }

  Status RunServer() override {
    const std::string workers = NameOf(World::kWorkers);
    // Set only while no worker is alive.
    std::optional<PeerRecoveries> recoveries;
    for (;;) {
      {
        const MutexLock lock(mutex_);
        if (stopped_) return OkStatus();
        if (!served_) return NoServer();
        const StatusOr<bool> ended = served_->groups->Ended(workers);
        if (ended.value_or(false)) return OkStatus();
        if (!recoveries || !recoveries->MayHoldWorkersUp()) RETURN_IF_ERROR(ended.status());
        if (served_->groups->HasPresentMember(workers)) {
          recoveries.reset();
        } else if (!recoveries) {
          recoveries.emplace(role_, client_options_);
        }
      }
      if (recoveries) recoveries->Probe();
      std::this_thread::sleep_for(kInterruptInterval);
      RETURN_IF_ERROR(CheckInterrupt());
    }
  }

  StatusOr<std::shared_ptr<Communicator>> InitWorker(Communicator::Options options) override {
    const MutexLock lock(mutex_);
    if (communicator_) return FailedPrecondition("this worker has already been started");
    RETURN_IF_ERROR(JoinOnce(World::kWorkers).status());
    options.rank = role_.index;
    options.world_size = role_.workers;
    options.job = role_.workers_job();
    ASSIGN_OR_RETURN(auto communicator, Communicator::Open(*store_, options));
    RETURN_IF_ERROR(communicator->Start());
    return communicator_ = ShareWithOwner(store_, std::move(communicator));
  }

  Status InitModel(const std::string& directory) override {
    return OnFirstWorker([&](Store& store) { return store.LoadAll(directory).status(); });
  }

  Status SaveModel(const std::string& directory, const SaveOptions& options) override {
    return OnFirstWorker([&](Store& store) { return store.SaveAll(directory, options).status(); });
  }

  StatusOr<std::shared_ptr<Group>> Members(World world) override {
    const MutexLock lock(mutex_);
    return JoinOnce(world == World::kAll && !role_.servers_take_part ? World::kWorkers : world);
  }

  Status Stop() override {
    const MutexLock lock(mutex_);
    if (stopped_) return OkStatus();
    // Communicator::Stop does not return a failure that the user has already seen. Read the failure
    // from the group instead, so that it can be passed on to the fleet's other groups.
    const auto trainers = communicator_ ? communicator_->Trainers().value_or(nullptr) : nullptr;
    Status status = communicator_ ? communicator_->Stop() : OkStatus();
    const Status failure = trainers ? trainers->failure() : OkStatus();
    // The servers wait for every worker to join and leave, even a worker that had nothing to do.
    if (!role_.is_server && role_.servers_take_part && !aborted_)
      status.Update(JoinOnce(World::kWorkers).status());
    stopped_ = true;
    // Leave the workers' group last, since the servers stop once it has ended.
    for (auto group = groups_.rbegin(); group != groups_.rend(); ++group) {
      if (!failure.ok()) group->second->Abort(MessageOf(failure));
      status.Update(group->second->Leave());
    }
    if (served_) status.Update(StopServing());
    return status;
  }

  void Abort(std::string_view reason) override {
    {
      const MutexLock lock(mutex_);
      aborted_ = true;
      if (communicator_) communicator_->Abort(reason);
      for (const auto& [world, group] : groups_) group->Abort(reason);
    }
    LogIfError(Stop(), "the fleet failed as it stopped");
  }

 private:
  struct Served {
    std::unique_ptr<Engine> engine;
    std::shared_ptr<GroupHost> groups;
    std::unique_ptr<EarlyServer> server;
  };

  static Status NoServer() { return FailedPrecondition("the server must be initialized first"); }

  Status Connect() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (store_) return OkStatus();
    if (!role_.servers.empty()) {
      ASSIGN_OR_RETURN(store_, Client::Connect(AddressesOf(role_), client_options_));
    } else if (role_.workers == 1) {
      ASSIGN_OR_RETURN(store_, LargeScaleKV::Open({}));
    } else {
      return InvalidArgument("{} workers need servers; set SPARSEKV_SERVERS", role_.workers);
    }
    return OkStatus();
  }

  StatusOr<std::shared_ptr<Group>> JoinOnce(World world) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (stopped_) return FailedPrecondition("the fleet has stopped");
    if (groups_.contains(world)) return groups_[world];
    if (world != World::kAll && role_.is_server != (world == World::kServers))
      return InvalidArgument("this process is not one of the {}", NameOf(world));
    if (role_.is_server && !served_) return NoServer();
    RETURN_IF_ERROR(Connect());
    const bool workers = world == World::kWorkers;
    const uint32_t before_servers = world == World::kServers ? 0 : role_.workers;
    const Group::Options options{
        .name = NameOf(world),
        .job = workers ? role_.workers_job() : role_.job,
        .rank = role_.index + (role_.is_server ? before_servers : 0),
        .size = before_servers + static_cast<uint32_t>(workers ? 0 : role_.servers.size()),
        .timeout = client_options_.timeout};
    ASSIGN_OR_RETURN(auto member, Member::Join(*store_, options, {.on_all_servers = workers}));
    return groups_[world] = ShareWithOwner<Group>(store_, std::move(member));
  }

  Status OnFirstWorker(absl::FunctionRef<Status(Store&)> work) {
    MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(const auto workers, JoinOnce(World::kWorkers));
    const std::shared_ptr<Communicator> communicator = communicator_;
    const std::shared_ptr<Store> store = store_;
    lock.unlock();
    if (communicator) RETURN_IF_ERROR(communicator->Flush());
    // In sync mode, leave the trainers while we wait. A worker that has more batches could not take
    // its remaining steps otherwise.
    const bool pause_training = communicator && communicator->IsRunning() &&
                                communicator->options().mode == Communicator::Mode::kSync;
    if (pause_training) RETURN_IF_ERROR(communicator->Stop());
    RETURN_IF_ERROR(workers->Barrier(kLongestTimeout));
    Status status = OnFirstRank(*workers, role_.is_first_worker(), [&] { return work(*store); });
    if (pause_training) status.Update(communicator->Start());
    return status;
  }

  // Groups meet at the first server, so it keeps serving until their other members have left.
  Status StopServing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto deadline = std::chrono::steady_clock::now() + client_options_.timeout;
    while (!aborted_ && std::chrono::steady_clock::now() < deadline && CheckInterrupt().ok() &&
           (served_->groups->HasPresentMember(NameOf(World::kServers)) ||
            served_->groups->HasPresentMember(NameOf(World::kAll)))) {
      std::this_thread::sleep_for(kInterruptInterval);
    }
    served_->server.reset();
    return served_->engine->Close();
  }

  const Role role_;
  Client::Options client_options_;
  Mutex mutex_;
  std::shared_ptr<Served> served_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Store> store_ ABSL_GUARDED_BY(mutex_);
  std::map<World, std::shared_ptr<Group>> groups_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Communicator> communicator_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::unique_ptr<Fleet> Fleet::Init(Role role, Client::Options client) {
  return std::make_unique<FleetProcess>(std::move(role), std::move(client));
}

}  // namespace sparsekv
