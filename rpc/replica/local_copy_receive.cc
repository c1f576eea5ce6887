// A backup's side of the method Copy. log_sender.cc has the primary's.
#include "base/interrupt.h"
#include "base/logging.h"
#include "engine/log/log_format.h"
#include "rpc/replica/local_copy.h"

namespace sparsekv {
namespace {

// A session keeps this much memory between messages, at most.
constexpr size_t kKeptBufferBytes = 8 * kMiB;

Status NotFollowing() { return Unavailable("this server does not follow that primary now"); }

}  // namespace

StatusOr<v1::CopyReply> LocalCopy::Receive(Session& session, const v1::CopyRequest& request,
                                           Chain values) {
  const auto is_stopping = [this] { return stopping_.load(); };
  const InterruptScope until_stopped(is_stopping);
  const size_t bytes = values.size();
  v1::CopyReply reply;
  std::shared_ptr<LogMirror> mirror;
  {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(ReceiveLocked(session, request, values, reply));
    mirror = mirror_;
  }
  if (mirror && request.has_first_record()) mirror->Pace(bytes, request.awaited());
  return reply;
}

Status LocalCopy::ReceiveLocked(Session& session, const v1::CopyRequest& request, Chain& values,
                                v1::CopyReply& reply) {
  if (request.has_open() && session.number == 0) session.open = request.open();
  const std::optional<uint32_t> share = membership_->Read([&](const Membership& rules) {
    const bool follows = session.open.backup() == rules.self() && session.open.primary() != 0 &&
                         rules.Follows(session.open.primary(), session.open.term());
    return follows ? rules.share() : std::nullopt;
  });
  if (!share || stopping_) return NotFollowing();
  if (request.has_open()) {
    session.number = ++sessions_;
    RETURN_IF_ERROR(Describe(reply));
    session.files.emplace(files_, StorePath());
    return OkStatus();
  }
  if (session.number != sessions_) return NotFollowing();
  if (request.has_cut_back_to()) return CutBack(session, *share, request.cut_back_to());
  if (request.has_start_over()) {
    RETURN_IF_ERROR(CheckMayDiscard());
    RETURN_IF_ERROR(DeleteRows());
    session.seeding = true;
    session.files.emplace(files_, StorePath());
    return OkStatus();
  }
  if (!session.seeding && !mirror_) return Unavailable("this server's store is closed");

  if (session.contents.size() + values.size() > kMaxBodyBytes + sizeof(RecordHeader))
    return InvalidArgument("the messages have more than the largest log record");
  while (values.size() != 0) session.contents += AsText(values.NextRun(values.size()));
  if (request.more() && !request.has_file()) return OkStatus();
  Status status;
  if (request.has_file()) {
    status = session.files->Add(request.file(), AsBytes(session.contents), !request.more());
  } else if (request.has_first_record() && !session.seeding) {
    status = Append(session, FromProto(request.first_record()));
  } else if (request.has_recovery_file() && std::exchange(session.seeding, false) && !mirror_) {
    status = CommitSeed(files_, StorePath(), AsBytes(session.contents));
    if (status.ok()) status = Open(*share);
  } else if (request.content_case() != v1::CopyRequest::CONTENT_NOT_SET) {
    status = InvalidArgument("the message is out of order");
  }
  session.contents.clear();
  if (session.contents.capacity() > kKeptBufferBytes) session.contents.shrink_to_fit();
  return status;
}

Status LocalCopy::Describe(v1::CopyReply& reply) {
  // A damaged store is as good as none, since the primary can replace it.
  if (const Status tended = Tend(); !absl::IsDataLoss(tended)) RETURN_IF_ERROR(tended);
  if (primary_) return NotFollowing();
  if (!mirror_) return OkStatus();
  RETURN_IF_ERROR(mirror_->Drain());
  reply.set_has_store(true);
  for (const Receipt last : store()->data_directory()->state().commit_order().ledger().Runs())
    ToProto(last, *reply.add_runs());
  ASSIGN_OR_RETURN(const RecoveryPoint point, ReadRecoveryPoint(files_, StorePath()));
  reply.set_recovery_point(point.position);
  return OkStatus();
}

Status LocalCopy::CheckMayDiscard() const {
  if (!membership_->Read(&Membership::is_in_sync)) return OkStatus();
  return Unavailable("this server still counts as in sync, and so keeps its log");
}

Status LocalCopy::CutBack(const Session& session, uint32_t share, uint64_t position) {
  if (!mirror_) return Unavailable("this server's store is closed");
  if (const uint64_t end = store()->data_directory()->log().last_position(); position < end) {
    RETURN_IF_ERROR(CheckMayDiscard());
    LogMessage(LogLevel::kInfo, fmt::format("undoing {} log records that the primary does not have",
                                            end - position));
    RETURN_IF_ERROR(Distrust(/*all=*/false));
    RETURN_IF_ERROR(CutStoreBack(files_, StorePath(), position));
    RETURN_IF_ERROR(Open(share));
  }
  if (store()->data_directory()->log().last_position() != position)
    return Unavailable("this server's log no longer reaches record {}", position);
  ASSIGN_OR_RETURN(const auto folders, ListChangeFolders(files_, StorePath()));
  for (const std::string& folder : folders) {
    if (std::ranges::count(session.open.folders(), folder) == 0) mirror_->RemoveFolder(folder);
  }
  return OkStatus();
}

Status LocalCopy::Append(const Session& session, Receipt first) {
  if (!membership_->Change([&](Membership& rules) {
        return rules.BeginAppend(session.open.primary(), session.open.term());
      }))
    return NotFollowing();
  LogMirror& mirror = *mirror_;
  const bool sync = options_.store.durability == Durability::kSync;
  // EndAppend must follow even if memory runs out.
  const Status appended = CatchBadJson(
      [&] { return mirror.Append({first, AsBytes(session.contents)}, sync).status(); });
  const uint64_t end = store()->data_directory()->log().last_position();
  membership_->Change([&](Membership& rules) { rules.EndAppend(end); });
  return appended;
}

}  // namespace sparsekv
