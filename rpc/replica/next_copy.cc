#include "rpc/replica/next_copy.h"

#include "base/interrupt.h"
#include "base/logging.h"

namespace sparsekv {

NextCopy::NextCopy(ReplicaOptions options, Path root, std::shared_ptr<LiveMembership> membership,
                   std::function<void()> on_progress)
    : options_(std::move(options)),
      root_(std::move(root)),
      membership_(std::move(membership)),
      on_progress_(std::move(on_progress)) {
  cleaner_.emplace(kInterruptInterval, [this] {
    const MutexLock lock(mutex_);
    DeleteIfGivenUp();
  });
}

// The resize may have been committed, so the folder stays. The next start decides about it.
NextCopy::~NextCopy() {
  cleaner_.reset();
  const MutexLock lock(mutex_);
  Close();
}

void NextCopy::Close() {
  const auto [store, mirror] = std::exchange(built_, {});
  if (mirror) mirror->Stop();
  if (store)
    LogIfError(store->Close(/*make_point=*/false), "a resize's store did not close cleanly");
}

void NextCopy::DeleteIfGivenUp() {
  const auto counts = [layout = layout_](const Membership& rules) {
    const ClusterMap& map = rules.map();
    return map.layout == layout || (map.resize && map.resize->layout == layout);
  };
  if (layout_ == 0 || membership_->Read(counts)) return;
  layout_ = 0;
  Close();
  LogIfError(options_.tuning.files.RemoveTree(folder_), "files stay until the next start");
  LogMessage(LogLevel::kInfo, "the resize was given up, and its rows are deleted");
}

Status NextCopy::Open(uint64_t layout) {
  DeleteIfGivenUp();
  const ClusterMap map = membership_->Read(&Membership::map);
  const ServerId self = membership_->Read(&Membership::self);
  if (map.epoch < layout || layout_ != 0) return Unavailable("it has yet to follow the map");
  const std::optional<uint32_t> share = map.resize ? map.resize->ShareOf(self) : std::nullopt;
  if (!map.resize || map.resize->layout != layout || !share || !map.servers.contains(self))
    return Aborted("the resize was given up");
  if (map.servers.at(self).joined > layout) return Aborted("it has restarted");

  layout_ = layout;
  folder_ = root_ / StoreFolderName(map.id, layout);
  run_ = RandomId();
  last_numbers_.clear();
  LargeScaleKV::Options store = options_.store;
  store.dir = folder_;
  store.server_index = *share;
  store.server_count = map.resize->builders.size();
  Tuning tuning = options_.tuning;
  tuning.as_backup = true;
  tuning.on_recovery = nullptr;
  ASSIGN_OR_RETURN(built_.store, Engine::Open(store, tuning));
  built_.mirror = std::make_shared<LogMirror>(*built_.store->data_directory(), on_progress_);
  LogMessage(LogLevel::kInfo,
             fmt::format("building share {} of {}", store.server_index, store.server_count));
  return options_.tuning.files.SyncDirectory(root_);
}

StatusOr<v1::MoveReply> NextCopy::Receive(const v1::MoveRequest& request,
                                          const EncodedRecord* record) {
  if (request.builder() != membership_->Read(&Membership::self))
    return Aborted("another server has its address");
  v1::MoveReply reply;
  MutexLock lock(mutex_);
  if (request.layout() != layout_) RETURN_IF_ERROR(Open(request.layout()));
  const std::shared_ptr<LogMirror> mirror = built_.mirror;
  if (!mirror) return Aborted("it could not open a second store; see its log");
  if (uint64_t& last = last_numbers_[request.sender()];
      record != nullptr && request.number() > last) {
    const uint64_t run = request.last_run() != 0 ? request.last_run() : run_;
    RETURN_IF_ERROR(mirror->Append(run, *record).status());
    last = request.number();
  }
  if (request.settle()) RETURN_IF_ERROR(Settle(reply));
  lock.unlock();
  if (record != nullptr) mirror->Pace(record->bytes(), /*primary_waits=*/true);
  return reply;
}

Status NextCopy::Settle(v1::MoveReply& reply) {
  DataDirectory& directory = *built_.store->data_directory();
  reply.set_position(directory.log().last_position());
  RETURN_IF_ERROR(directory.log().Sync(reply.position()));
  RETURN_IF_ERROR(built_.mirror->Drain());
  for (const VariablePtr& variable : directory.state().catalog().All()) {
    const KeyCount keys = variable->table->stats().keys;
    (*reply.mutable_keys())[variable->name] = keys.rows + keys.waiting;
  }
  return OkStatus();
}

std::optional<uint32_t> NextCopy::ShareIn(uint64_t layout) const {
  const MutexLock lock(mutex_);
  if (layout != layout_ || !built_.store) return std::nullopt;
  return built_.store->options().server_index;
}

NextCopy::Built NextCopy::Take() {
  const MutexLock lock(mutex_);
  layout_ = 0;
  return std::exchange(built_, {});
}

}  // namespace sparsekv
