#include "rpc/replica/replica.h"

#include <absl/cleanup/cleanup.h>
#include <unistd.h>

#include "base/logging.h"
#include "engine/log/log_format.h"
#include "rpc/client/cluster.h"
#include "rpc/replica/rearrangements.h"
#include "rpc/wire/addresses.h"
#include "rpc/wire/misdirected.h"

namespace sparsekv {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kTickInterval{20};
constexpr milliseconds kMapInterval{500};
constexpr milliseconds kPingTimeout{1000};
constexpr milliseconds kWitnessTimeout{500};
constexpr size_t kMaxZoneBytes = 64;
// How often a user's change of the map is tried, while servers keep changing it first.
constexpr int kMostManageTries = 20;

StatusOr<std::string> AddressToAdvertise(const std::string& given, const std::string& listening) {
  std::string address = given.empty() ? listening : given;
  RETURN_IF_ERROR(WithContext(CheckAddress(address), "--advertise"));
  if (UnixPathOf(address)) return address;
  std::string host(HostOf(address));
  if (host == "0.0.0.0" || host == "[::]") {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    host = name.data();
  }
  const uint16_t port = *PortOf(address) != 0 ? *PortOf(address) : PortOf(listening).value_or(0);
  return fmt::format("{}:{}", host, port);
}

std::string_view RoleIn(const ClusterMap& map, ServerId id) {
  const std::optional<uint32_t> index = map.ShareOf(id);
  if (!index) return "spare";
  const ClusterMap::Share& share = map.shares[*index];
  return share.stand_in == id                                                ? "stand-in"
         : share.primary == id || (share.term == 0 && share.contact() == id) ? "primary"
         : Contains(share.in_sync, id)                                       ? "backup"
                                                                             : "syncing";
}

std::string DescribeRole(const ClusterMap& map, ServerId id) {
  const std::optional<uint32_t> index = map.ShareOf(id);
  if (!index) return "a spare";
  return fmt::format("{} in share {} of {}", RoleIn(map, id), *index, map.shares.size());
}

}  // namespace

// A thread that pings one peer. A peer that hangs then delays no other's pings.
class Replica::Pinger {
 public:
  Pinger(Replica& owner, ServerId peer, const std::string& address)
      : owner_(owner), peer_(peer), connection_(owner.dial_(address)), thread_([this] { Run(); }) {}
  ~Pinger() {
    Cancel();
    thread_.join();
  }

  void Cancel() { cancelled_ = true; }
  bool ended() const { return ended_; }

 private:
  void Run() {
    for (bool worked = false; !cancelled_;) {
      const auto began = std::chrono::steady_clock::now();
      const bool worked_before = std::exchange(worked, Ping().ok());
      // Only a second try tells a broken connection from a server that has stopped.
      if (worked || !worked_before) Pause(began + Membership::kPingInterval, worked);
    }
    ended_ = true;
  }

  void Pause(std::chrono::steady_clock::time_point until, bool may_hurry) const {
    const auto is_eager = [](const Membership& rules) {
      return rules.IsEagerForPings(LiveMembership::Now());
    };
    while (std::chrono::steady_clock::now() < until) {
      std::this_thread::sleep_for(kTickInterval);
      if (may_hurry && owner_.membership_->Read(is_eager)) return;
    }
  }

  Status Ping() {
    const Membership::Time sent_at = LiveMembership::Now();
    v1::PingMessage request;
    request.set_report(owner_.Report().Encode());
    v1::PingMessage reply;
    const Status status =
        connection_->CallOnce(fmt::format("{}Ping", kMethodPrefix), request, reply, kPingTimeout);
    const StatusOr<ServerReport> report =
        status.ok() ? ServerReport::Decode(reply.report()) : status;
    const bool refused = MessageOf(status).find("Connection refused") != std::string_view::npos;
    const bool gone = report.ok() ? report->id != peer_ : refused;
    if (cancelled_) return status;
    owner_.membership_->Change([&](Membership& rules) {
      if (gone) return rules.NoteGone(peer_);
      if (report.ok()) rules.NoteReply(*report, sent_at, LiveMembership::Now());
    });
    if (report.ok() && !gone)
      owner_.heard_epoch_ = std::max<uint64_t>(owner_.heard_epoch_, report->epoch);
    if (!gone && !status.ok() && !std::exchange(warned_, true))
      LogIfError(status, "cannot reach " + connection_->address());
    warned_ &= !status.ok();
    return status;
  }

  Replica& owner_;
  const ServerId peer_;
  const std::unique_ptr<Connection> connection_;
  bool warned_ = false;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> ended_ = false;
  std::thread thread_;
};

StatusOr<std::unique_ptr<Replica>> Replica::Join(ReplicaOptions options,
                                                 const Server::Options& server,
                                                 std::shared_ptr<Tokens> tokens,
                                                 const std::string& address, Frontend frontend) {
  if (options.store.dir.empty() || options.store.durability == Durability::kNone)
    return InvalidArgument(
        "copies are made from the log, so --etcd needs --dir and a durability other than none");
  if (options.zone.size() > kMaxZoneBytes || !IsUtf8(options.zone))
    return InvalidArgument("a zone's name must be UTF-8, of {} bytes at most", kMaxZoneBytes);
  ASSIGN_OR_RETURN(options.store, Engine::Complete(options.store, options.tuning));
  ASSIGN_OR_RETURN(options.advertise, AddressToAdvertise(options.advertise, address));
  ASSIGN_OR_RETURN(EtcdMap etcd, EtcdMap::Open(options.etcd, options.cluster));
  ASSIGN_OR_RETURN(EtcdMap etcd_for_users, EtcdMap::Open(options.etcd, options.cluster));
  options.tuning.shared_budget = std::make_shared<SharedBudget>();
  if (options.peer_ca.empty())
    options.peer_ca = server.tls_ca.empty() ? server.tls_cert : server.tls_ca;
  ASSIGN_OR_RETURN(Dialer dial, DialerFor({.tls_ca = options.peer_ca,
                                           .tls_cert = server.tls_cert,
                                           .tls_key = server.tls_key}));
  dial.secrets.tokens = std::move(tokens);

  std::error_code error;
  const Path root =
      std::filesystem::weakly_canonical(std::filesystem::absolute(options.store.dir, error), error);
  if (error) return IoError("{}: {}", options.store.dir, error.message());
  const Files& files = options.tuning.files;
  RETURN_IF_ERROR(files.CreateDirectories(root));
  ASSIGN_OR_RETURN(std::unique_ptr<FileLock> lock, FileLock::TryAcquire(root));
  // A store without etcd locks only its lock file.
  if (const auto stores_lock = FileLock::TryAcquire(root / kLockFile);
      !lock || (stores_lock.ok() && *stores_lock == nullptr))
    return FailedPrecondition("{} is in use by another store", root.native());
  ASSIGN_OR_RETURN(Joined joined, JoinCluster(options, root, etcd, dial));
  LogMessage(LogLevel::kInfo,
             fmt::format("joined the cluster {} at {}, as {}", Quoted(options.cluster),
                         options.advertise, DescribeRole(joined.map, joined.record.server)));
  return std::make_unique<Replica>(options, root, std::move(lock), std::move(etcd),
                                   std::move(etcd_for_users), std::move(joined), std::move(dial),
                                   std::move(frontend));
}

Replica::Replica(const ReplicaOptions& options, Path root, std::unique_ptr<FileLock> lock,
                 EtcdMap etcd, EtcdMap etcd_for_users, Joined joined, Dialer dial,
                 Frontend frontend)
    : lock_(std::move(lock)),
      dial_(std::move(dial)),
      membership_(std::make_shared<LiveMembership>(joined.record.server, std::move(joined.map),
                                                   joined.start)),
      copy_(options, std::move(root), joined.record, membership_, dial_, std::move(frontend)),
      etcd_(std::move(etcd)),
      etcd_for_users_(std::move(etcd_for_users)) {
  maintainer_.emplace(kTickInterval, [this] { copy_.Maintain(); });
  map_syncer_.emplace(kMapInterval, [this] { SyncMap(); });
  witness_asker_.emplace(kWitnessTimeout, [this] { AskWitness(); });
  ticker_.emplace(kTickInterval, [this] { Tick(); });
}

Replica::~Replica() { LogIfError(Stop(), "the store did not close cleanly"); }

Status Replica::Stop() {
  ticker_.reset();
  witness_asker_.reset();
  map_syncer_.reset();
  const Status stopped = copy_.Stop();
  maintainer_.reset();
  pingers_.clear();
  cancelled_.clear();
  return stopped;
}

ServerReport Replica::Report() const {
  ServerReport report = membership_->Read(&Membership::Report);
  copy_.Complete(report);
  return report;
}

void Replica::Tick() {
  std::set<std::pair<ServerId, std::string>> peers;
  const bool wants_etcd = membership_->Change([&](Membership& rules) {
    rules.Tick(LiveMembership::Now());
    for (const ServerId id : rules.PeersToPing())
      peers.emplace(id, rules.map().servers.at(id).address);
    return heard_epoch_.exchange(0) > rules.map().epoch || rules.Propose(LiveMembership::Now());
  });
  if (wants_etcd) map_syncer_->Wake();
  for (auto pinger = pingers_.begin(); pinger != pingers_.end();) {
    if (peers.contains(pinger->first)) {
      ++pinger;
      continue;
    }
    cancelled_.emplace_back(std::move(pinger->second))->Cancel();
    pinger = pingers_.erase(pinger);
  }
  std::erase_if(cancelled_, [](const auto& pinger) { return pinger->ended(); });
  for (const auto& peer : peers) {
    std::unique_ptr<Pinger>& pinger = pingers_[peer];
    if (!pinger) pinger = std::make_unique<Pinger>(*this, peer.first, peer.second);
  }
}

void Replica::SyncMap() {
  const auto sync = [this]() -> Status {
    std::optional<ClusterMap> proposal = membership_->Read(
        [](const Membership& rules) { return rules.Propose(LiveMembership::Now()); });
    // The revision that etcd_ compares must be that of the map which the proposal rests on.
    if (proposal && in_step_with_etcd_) {
      ASSIGN_OR_RETURN(const bool replaced, etcd_.Replace(*proposal));
      if (replaced) {
        Learn(*std::move(proposal));
        return OkStatus();
      }
    }
    ASSIGN_OR_RETURN(std::optional<ClusterMap> map, etcd_.Read());
    if (map) in_step_with_etcd_ = Learn(*std::move(map));
    return in_step_with_etcd_ ? OkStatus()
                              : DataLoss("etcd has an older map, or another cluster's");
  };
  const Membership::Time asked_at = LiveMembership::Now();
  const Status status = sync();
  if (status.ok()) membership_->Change([&](Membership& rules) { rules.NoteEtcdRead(asked_at); });
  if (reaches_etcd_.exchange(status.ok()) == status.ok()) return;
  LogIfError(status, "no server can be replaced until etcd is back");
  if (status.ok()) LogMessage(LogLevel::kInfo, "etcd is back");
}

void Replica::AskWitness() {
  const Membership::Time asked_at = LiveMembership::Now();
  const std::vector<ServerId> witnesses = membership_->Read(&Membership::Witnesses);
  if (witnesses.empty()) return;
  const ClusterMap known = membership_->Read(&Membership::map);
  const ServerId id = witnesses[witness_turn_ % witnesses.size()];
  if (!known.servers.contains(id)) return;
  const std::string& address = known.servers.at(id).address;
  if (!witness_ || witness_->address() != address) witness_ = dial_(address);
  const StatusOr<Located> located = sparsekv::Locate(*witness_, known, kWitnessTimeout);
  if (!located.ok() || located->report.id != id) {
    ++witness_turn_;
    return;
  }
  membership_->Change(
      [&](Membership& rules) { rules.NoteWitness(located->newer_map.value_or(known), asked_at); });
}

bool Replica::Learn(ClusterMap map) {
  const ClusterMap old = membership_->Read(&Membership::map);
  if (map.id != old.id || map.epoch <= old.epoch ||
      (map.layout == old.layout && map.shares.size() != old.shares.size()))
    return false;
  const ServerId self = membership_->Read(&Membership::self);
  const auto why_dropped = [&](ServerId id) {
    const auto found = map.servers.find(id);
    return found == map.servers.end() ? "another server has its address" : found->second.dropped;
  };
  const bool resized = map.layout != old.layout;
  const std::optional<uint32_t> index = resized ? std::nullopt : old.ShareOf(self);
  if (DescribeRole(map, self) != DescribeRole(old, self)) {
    const bool dropped = index && !map.ShareOf(self) && RoleIn(old, self) != "stand-in";
    takeovers_ +=
        !resized && RoleIn(map, self) == "primary" && map.shares[*map.ShareOf(self)].term > 1;
    LogMessage(dropped ? LogLevel::kWarning : LogLevel::kInfo,
               fmt::format("now {}{}", DescribeRole(map, self),
                           dropped ? ", dropped since " + why_dropped(self) : ""));
  }
  if (index && RoleIn(old, self) == "primary" && RoleIn(map, self) == "primary") {
    for (const ServerId id : old.shares[*index].members()) {
      const std::string& address = old.servers.at(id).address;
      if (map.ShareOf(id) != index) {
        ++backups_dropped_;
        LogMessage(LogLevel::kWarning,
                   fmt::format("dropped the backup at {}, since {}", address, why_dropped(id)));
      } else if (RoleIn(old, id) == "syncing" && RoleIn(map, id) == "backup") {
        LogMessage(LogLevel::kInfo, fmt::format("the backup at {} is in sync", address));
      }
    }
  }
  membership_->Change(
      [&](Membership& rules) { rules.Learn(std::move(map), LiveMembership::Now()); });
  maintainer_->Wake();
  return true;
}

v1::HelloReply Replica::Locate(const v1::HelloRequest::Locate& request) {
  if (request.has_stand_in_for()) {
    membership_->Change([&](Membership& rules) {
      rules.AskToStandIn(request.stand_in_for(), LiveMembership::Now());
    });
  }
  v1::HelloReply reply;
  reply.set_protocol_version(kProtocolVersion);
  const ServerReport report = Report();
  reply.set_report(report.Encode());
  heard_epoch_ = std::max<uint64_t>(heard_epoch_, request.known_epoch());
  if (report.epoch > request.known_epoch())
    reply.set_map(membership_->Read(&Membership::map).Encode());
  return reply;
}

StatusOr<v1::PingMessage> Replica::Ping(const v1::PingMessage& request) {
  ASSIGN_OR_RETURN(const ServerReport sender, ServerReport::Decode(request.report()));
  ServerReport report = membership_->Change(
      [&](Membership& rules) { return rules.Answer(sender, LiveMembership::Now()); });
  heard_epoch_ = std::max<uint64_t>(heard_epoch_, sender.epoch);
  copy_.Complete(report);
  v1::PingMessage reply;
  reply.set_report(report.Encode());
  return reply;
}

Status Replica::Copy(grpc::ServerContext& context, CopyStream& stream) {
  const absl::Cleanup forget = [&] {
    const MutexLock lock(stream_mutex_);
    if (latest_stream_ == &context) latest_stream_ = nullptr;
  };
  LocalCopy::Session session;
  for (grpc::ByteBuffer message; stream.Read(&message);) {
    v1::CopyRequest request;
    ASSIGN_OR_RETURN(const Payload payload, Unpack(message, request, kMiB));
    ASSIGN_OR_RETURN(const v1::CopyReply reply, copy_.Receive(session, request, payload.values));
    if (request.has_open()) {
      const MutexLock lock(stream_mutex_);
      grpc::ServerContext* earlier = std::exchange(latest_stream_, &context);
      if (earlier != nullptr && earlier != &context) earlier->TryCancel();
    }
    if (!stream.Write(Pack(reply))) break;
  }
  return OkStatus();
}

StatusOr<v1::ManageReply> Replica::Manage(const v1::ManageRequest& request) {
  v1::ManageReply reply;
  std::error_code error;
  reply.set_free_bytes(std::filesystem::space(copy_.root(), error).available);
  if (request.change_case() == v1::ManageRequest::CHANGE_NOT_SET) return reply;

  const MutexLock lock(manage_mutex_);
  for (int tries = 0; tries < kMostManageTries; ++tries) {
    ASSIGN_OR_RETURN(std::optional<ClusterMap> read, etcd_for_users_.Read());
    if (read) map_for_users_ = *std::move(read);
    if (map_for_users_.id != request.cluster()) return Unavailable("it belongs to another cluster");
    ClusterMap next = map_for_users_;
    ++next.epoch;
    ASSIGN_OR_RETURN(const bool changed, Rearrange(next, request));
    if (changed) {
      ASSIGN_OR_RETURN(const bool replaced, etcd_for_users_.Replace(next));
      if (!replaced) continue;
      map_for_users_ = std::move(next);
    }
    heard_epoch_ = std::max<uint64_t>(heard_epoch_, map_for_users_.epoch);
    reply.set_map(map_for_users_.Encode());
    return reply;
  }
  return Unavailable("the cluster's map keeps changing");
}

StatusOr<v1::MoveReply> Replica::Move(const v1::MoveRequest& request, Chain body) {
  heard_epoch_ = std::max<uint64_t>(heard_epoch_, request.layout());
  if (body.size() == 0) return copy_.next_copy().Receive(request, nullptr);
  const Buffer<std::byte> aligned(body.size());
  body.Read(aligned.data(), aligned.size());
  ASSIGN_OR_RETURN(const LogRecord decoded, DecodeRecord(aligned.span(), kLogFormat.version));
  const EncodedRecord record({}, decoded.catalog_change, decoded.ops);
  return copy_.next_copy().Receive(request, &record);
}

Status Replica::Refusal() const {
  const std::string role = membership_->Read(
      [](const Membership& rules) { return DescribeRole(rules.map(), rules.self()); });
  const std::string problem = Report().problem;
  return Misdirected(fmt::format("it is {}, and takes no calls now{}{}", role,
                                 problem.empty() ? "" : ": ", problem));
}

Replica::Figures Replica::figures() const {
  Figures figures{.takeovers = takeovers_,
                  .backups_dropped = backups_dropped_,
                  .rebuilds = copy_.rebuilds(),
                  .reaches_etcd = reaches_etcd_,
                  .apply_lag = copy_.apply_lag()};
  membership_->Read([&](const Membership& rules) {
    figures.role = RoleIn(rules.map(), rules.self());
    figures.backup_lag_records = rules.FollowersLag();
    figures.copies_wanted = rules.map().copies;
    if (rules.share()) figures.copies_in_sync = rules.map().shares[*rules.share()].in_sync.size();
  });
  return figures;
}

}  // namespace sparsekv
