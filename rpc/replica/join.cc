#include "rpc/replica/join.h"

#include <fstream>

#include "accessor/vector_target.h"
#include "base/interrupt.h"
#include "base/logging.h"
#include "engine/copy/copied_files.h"

namespace sparsekv {
namespace {

constexpr std::chrono::seconds kTwinTimeout{1};

// Not thread-safe.
class Joiner {
 public:
  Joiner(const ReplicaOptions& options, const Path& root, EtcdMap& etcd, const Dialer& dial)
      : options_(options), files_(options.tuning.files), root_(root), etcd_(etcd), dial_(dial) {}

  StatusOr<Joined> Run() {
    RETURN_IF_ERROR(ReadDirectory());
    const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
    for (bool warned = false;;) {
      const StatusOr<bool> joined = Try();
      if (joined.value_or(false)) break;
      if (!joined.ok() && !absl::IsUnavailable(joined.status())) {
        // The directory stays as usable as it was.
        if (record_.cluster == 0) files_.RemoveTree(root_ / kCopyFile).IgnoreError();
        return joined.status();
      }
      if (std::chrono::steady_clock::now() > deadline) {
        return Unavailable("could not join the cluster within {} s: {}", kLongestWait.count(),
                           joined.ok() ? "its map keeps changing" : MessageOf(joined.status()));
      }
      if (!joined.ok() && !std::exchange(warned, true)) LogIfError(joined.status(), "waiting");
      // Servers that start together then take turns.
      std::this_thread::sleep_for(std::chrono::milliseconds(RandomId() % (joined.ok() ? 20 : 200)));
    }
    if (options_.count.value_or(map_->shares.size()) != map_->shares.size() ||
        options_.copies.value_or(map_->copies) != map_->copies) {
      LogMessage(
          LogLevel::kWarning,
          fmt::format("the cluster has --count {} --copies {}, and only a resize changes those",
                      map_->shares.size(), map_->copies));
    }

    ASSIGN_OR_RETURN(const std::string boot, IntactIn(Durability::kLog));
    const bool intact = record_.intact_in == boot || record_.intact_in == CopyMarker::kEveryBoot;
    ASSIGN_OR_RETURN(const std::string now, IntactIn(options_.store.durability));
    record_.cluster = map_->id;
    record_.intact_in = intact ? now : "";
    // This start has barred any resize that is under way, so only one store can still count.
    RETURN_IF_ERROR(
        DeleteStoresBut(files_, root_, outdated_ ? std::nullopt : std::optional(record_.folder)));
    RETURN_IF_ERROR(WriteCopyMarker(files_, root_, record_));
    return Joined{*std::move(map_), record_, {record_.share, intact}};
  }

 private:
  Status ReadDirectory() {
    ASSIGN_OR_RETURN(const std::optional<CopyMarker> found, ReadCopyMarker(files_, root_));
    record_ = found.value_or(CopyMarker{.server = RandomId()});
    ASSIGN_OR_RETURN(const Path store, FindStore(files_, root_));
    if (store != root_) record_.folder = store.filename();
    ASSIGN_OR_RETURN(const bool has_store, files_.Exists(store / kRecoveryFile));
    if (!has_store) record_.share.reset();
    if (record_.cluster != 0) return OkStatus();
    if (has_store) {
      ASSIGN_OR_RETURN(const RecoveryPoint point, ReadRecoveryPoint(files_, store));
      record_.share = point.server_index;
      adopted_count_ = point.server_count;
      return OkStatus();
    }
    // The server will delete whatever has the names of a store's folders.
    ASSIGN_OR_RETURN(const auto names, files_.List(root_));
    for (const std::string& name : names) {
      if (!IsStoresDirectory(name) && !IsStoreFolder(name) && name != kManifestFile) continue;
      return InvalidArgument("{} has {}, and is not a whole data directory; give an empty one",
                             root_.native(), name);
    }
    return OkStatus();
  }

  ClusterMap NewMap() const {
    return {.id = RandomId(),
            .name = options_.cluster,
            .copies = options_.copies.value_or(1),
            .vector_target = VectorTarget(),
            .adopted = adopted_count_.has_value(),
            .shares = std::vector<ClusterMap::Share>(
                options_.count.value_or(adopted_count_.value_or(1)))};
  }

  Status CheckFits(const ClusterMap& map) const {
    const bool is_known = record_.cluster == 0 || record_.cluster == map.id;
    if (!is_known || record_.layout > map.layout ||
        (record_.cluster != 0 && record_.share && record_.layout == map.layout &&
         (*record_.share >= map.shares.size() ||
          map.shares[*record_.share].term < record_.led_term))) {
      return FailedPrecondition(
          "{} belongs to a cluster that etcd does not have under the name \"{}\", or has an older "
          "map of. Check --etcd, --cluster and --dir. If etcd has lost its data, see \"Losing "
          "etcd\" in the manual",
          root_.native(), options_.cluster);
    }
    if (adopted_count_.value_or(map.shares.size()) != map.shares.size()) {
      return InvalidArgument("{} belongs to one of {} servers, and the cluster has {} shares",
                             root_.native(), *adopted_count_, map.shares.size());
    }
    if (UseVectorTarget(map.vector_target)) return OkStatus();
    return FailedPrecondition(
        "the cluster computes with {}, which this CPU lacks, so its rows would differ from the "
        "other "
        "copies'. Found the cluster on its oldest CPU",
        map.vector_target);
  }

  // A resize may have been committed since the marker was written. The server then has the store
  // that it built, which was whole and synced, or nothing.
  Status FollowLayout(const ClusterMap& map) {
    if (record_.layout == map.layout || adopted_count_) return OkStatus();
    record_ = {record_.cluster, record_.server};
    record_.layout = map.layout;
    const std::string folder = StoreFolderName(map.id, map.layout);
    ASSIGN_OR_RETURN(const bool has_built, files_.Exists(root_ / folder));
    outdated_ = !has_built;
    if (!has_built) return OkStatus();
    ASSIGN_OR_RETURN(const RecoveryPoint point, ReadRecoveryPoint(files_, root_ / folder));
    record_.share = point.server_index;
    record_.folder = folder;
    record_.intact_in = CopyMarker::kEveryBoot;
    return OkStatus();
  }

  Status CheckIsNoClone(const ClusterMap& map) {
    const auto own = map.servers.find(record_.server);
    if (own == map.servers.end() || own->second.address == options_.advertise ||
        std::exchange(looked_for_twin_, true))
      return OkStatus();
    const StatusOr<Located> twin = Locate(*dial_(own->second.address), map, kTwinTimeout);
    if (!twin.ok() || twin->report.id != record_.server) return OkStatus();
    return FailedPrecondition(
        "{} is a copy of the directory of the running server {}. Give a new server an empty "
        "directory, and the cluster will fill it",
        root_.native(), own->second.address);
  }

  // Returns false if another server has changed the map first.
  StatusOr<bool> Try() {
    const StatusOr<std::optional<ClusterMap>> read = etcd_.Read();
    if (!absl::IsNotFound(read.status())) RETURN_IF_ERROR(read.status());
    if (read.ok() && *read) map_ = *read;
    ClusterMap next = map_ ? *map_ : NewMap();
    RETURN_IF_ERROR(CheckFits(next));
    RETURN_IF_ERROR(CheckIsNoClone(next));
    RETURN_IF_ERROR(FollowLayout(next));
    const ServerId id = record_.server;
    RETURN_IF_ERROR(Register(next, id, {options_.advertise, options_.zone, ++next.epoch},
                             /*is_blank=*/!record_.share));
    if (adopted_count_) {
      RETURN_IF_ERROR(WithContext(Adopt(next, id, *record_.share), root_.native()));
    } else if (!next.ShareOf(id)) {
      TakePlace(next, id, record_.share);
    }
    // The id must be on disk before it is in the map.
    if (record_.cluster == 0) RETURN_IF_ERROR(WriteCopyMarker(files_, root_, record_));
    ASSIGN_OR_RETURN(const bool replaced, etcd_.Replace(next));
    if (replaced) map_ = std::move(next);
    return replaced;
  }

  const ReplicaOptions& options_;
  const Files& files_;
  const Path& root_;
  EtcdMap& etcd_;
  const Dialer& dial_;
  CopyMarker record_;
  bool looked_for_twin_ = false;
  bool outdated_ = false;  // Whatever rows the directory has are of an earlier layout.
  std::optional<uint32_t>
      adopted_count_;              // Set if the directory comes from a cluster without etcd.
  std::optional<ClusterMap> map_;  // As etcd last had it.
};

}  // namespace

StatusOr<std::string> IntactIn(Durability durability) {
  if (durability == Durability::kSync) return std::string(CopyMarker::kEveryBoot);
  constexpr const char* kPath = "/proc/sys/kernel/random/boot_id";
  std::string id;
  if (std::ifstream(kPath) >> id) return id;
  return IoError("cannot read {}, which tells a reboot from a restart", kPath);
}

StatusOr<Joined> JoinCluster(const ReplicaOptions& options, const Path& root, EtcdMap& etcd,
                             const Dialer& dial) {
  return Joiner(options, root, etcd, dial).Run();
}

}  // namespace sparsekv
