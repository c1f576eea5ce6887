#include "rpc/replica/log_sender.h"

#include <absl/cleanup/cleanup.h>
#include <grpcpp/channel.h>
#include <nlohmann/json.hpp>

#include "base/logging.h"
#include "engine/copy/copied_files.h"

namespace sparsekv {
namespace {

using std::chrono::milliseconds;

constexpr size_t kMessageBytes = 4 * kMiB;
// An idle sender sends an empty message this often, and so notices a backup's restart.
constexpr milliseconds kIdleInterval{200};
constexpr milliseconds kRetryPause{50};
constexpr int kMostFailures = 3;
constexpr int kMostBrakedSeeds = 2;
// The time that an answer takes beyond kPromptAnswer is debt. A tenth of the time that passes is
// forgiven.
constexpr milliseconds kPromptAnswer{250};
constexpr milliseconds kMostDebt{2000};
constexpr milliseconds kProbationDebt{500};
constexpr int kTimePerForgiven = 10;

}  // namespace

LogSender::LogSender(DataDirectory& directory, LiveMembership& membership, ServerId backup,
                     std::unique_ptr<Connection> connection, Settings settings)
    : directory_(directory),
      membership_(membership),
      backup_(backup),
      connection_(std::move(connection)),
      oldest_start_(settings.oldest_start),
      debt_(settings.on_probation ? kProbationDebt : milliseconds()),
      seeds_left_(settings.on_probation ? -1 : kMostBrakedSeeds),
      thread_([this] {
        Run();
        ended_ = true;
      }) {}

LogSender::~LogSender() {
  Cancel();
  thread_.join();
}

void LogSender::Cancel() {
  const MutexLock lock(mutex_);
  cancelled_ = true;
  if (context_ != nullptr) context_->TryCancel();
  if (tail_ != nullptr) tail_->Stop();
  cancelled_changed_.notify_all();
}

bool LogSender::IsTooSlow() const {
  const MutexLock lock(mutex_);
  const Clock::duration late =
      waiting_since_ ? Clock::now() - *waiting_since_ - kPromptAnswer : Clock::duration();
  return debt_ + std::max(late, {}) >= kMostDebt;
}

std::optional<uint64_t> LogSender::TakeSentBytes() {
  const uint64_t bytes = sent_bytes_.exchange(0);
  return seeds_left_ >= 0 ? std::optional(bytes) : std::nullopt;
}

bool LogSender::is_awaited() const {
  return membership_.Read([&](const Membership& rules) { return rules.Awaits(backup_); });
}

void LogSender::Run() {
  for (;;) {
    const Status ended = CatchBadJson([this] { return RunSession(); });
    MutexLock lock(mutex_);
    const auto cancelled = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return cancelled_; };
    if (cancelled_changed_.wait_for(lock, kRetryPause, cancelled)) return;
    lock.unlock();
    // The pings decide about a backup that cannot be reached, or has yet to read the map.
    if (absl::IsUnavailable(ended) || ++failures_ < kMostFailures) continue;
    membership_.Change([&](Membership& rules) {
      rules.NoteUnfit(backup_, fmt::format("it could not take the log: {}", MessageOf(ended)));
    });
  }
}

Status LogSender::RunSession() {
  grpc::ClientContext context;
  connection_->Authorize(context);
  connection_->ReopenIfFailed();
  {
    const MutexLock lock(mutex_);
    if (cancelled_) return absl::CancelledError();
    context_ = &context;
    if (!waiting_since_) waiting_since_ = Clock::now();
  }
  const std::shared_ptr<grpc::Channel> channel = connection_->channel();
  const absl::Cleanup forget_call = [this] {
    stream_.reset();
    const MutexLock lock(mutex_);
    context_ = nullptr;
  };
  static const auto* const path = new std::string(fmt::format("{}Copy", kMethodPrefix));
  stream_.reset(
      grpc::internal::ClientReaderWriterFactory<grpc::ByteBuffer, grpc::ByteBuffer>::Create(
          channel.get(), {path->c_str(), grpc::internal::RpcMethod::BIDI_STREAMING}, &context));
  broke_off_ = following_ = false;
  Status ended = CatchUpAndFollow();
  if (!broke_off_) context.TryCancel();
  const grpc::Status finished = stream_->Finish();
  if (!broke_off_) return ended;
  const bool is_backups_own = context.GetServerTrailingMetadata().count(kOwnErrorTrailer) != 0;
  return {is_backups_own ? static_cast<absl::StatusCode>(finished.error_code())
                         : absl::StatusCode::kUnavailable,
          finished.error_message()};
}

Status LogSender::CatchUpAndFollow() {
  v1::CopyRequest request;
  v1::CopyRequest::Open& open = *request.mutable_open();
  membership_.Change([&](Membership& rules) {
    rules.NoteCopied(backup_, 0);
    open.set_primary(rules.self());
    open.set_term(rules.term());
  });
  open.set_backup(backup_);
  ASSIGN_OR_RETURN(const auto folders, ListChangeFolders(directory_.files(), directory_.root()));
  open.mutable_folders()->Add(folders.begin(), folders.end());
  ASSIGN_OR_RETURN(const v1::CopyReply backup, Send(request));
  ASSIGN_OR_RETURN(std::unique_ptr<LogTail> tail, Resume(backup));
  if (!tail) {
    // A copy that counts may be the only one with some write, so it must first stop counting.
    if (is_awaited()) return FailedPrecondition("its log does not continue into the primary's");
    ASSIGN_OR_RETURN(tail, Seed());
  }
  const auto publish = [this](LogTail* current) {
    const MutexLock lock(mutex_);
    tail_ = current;
  };
  publish(tail.get());
  const absl::Cleanup withdraw = [&] { publish(nullptr); };
  following_ = true;
  return Follow(*tail);
}

StatusOr<std::unique_ptr<LogTail>> LogSender::Resume(const v1::CopyReply& backup) {
  std::vector<Receipt> runs;
  for (const v1::Receipt& last : backup.runs()) runs.push_back(FromProto(last));
  const uint64_t shared = directory_.state().commit_order().ledger().SharedPrefix(runs);
  const bool is_ahead = !runs.empty() && runs.back().position > shared;
  auto tail = std::make_unique<LogTail>(directory_.log(), shared);
  if (!backup.has_store() || std::max(backup.recovery_point(), oldest_start_) > shared ||
      !tail->CanRead() || (is_ahead && is_awaited()))
    return nullptr;
  v1::CopyRequest request;
  request.set_cut_back_to(shared);
  RETURN_IF_ERROR(Send(request).status());
  return tail;
}

StatusOr<std::unique_ptr<LogTail>> LogSender::Seed() {
  const Clock::time_point began = Clock::now();
  v1::CopyRequest request;
  request.set_start_over(true);
  RETURN_IF_ERROR(Send(request).status());
  --seeds_left_;
  ASSIGN_OR_RETURN(const auto pinned, directory_.PinRecentPoint());
  ASSIGN_OR_RETURN(const std::vector<Path> paths,
                   ListSeedFiles(directory_.files(), directory_.root(), pinned->point));
  for (const Path& path : paths) RETURN_IF_ERROR(SendFile(path));
  request.set_recovery_file(true);
  const auto contents = std::make_shared<std::string>(pinned->recovery_file);
  RETURN_IF_ERROR(SendAll(request, AsBytes(*contents), contents));
  LogMessage(LogLevel::kInfo,
             fmt::format("sent {} a recovery point in {:.1f} s", connection_->address(),
                         std::chrono::duration<double>(Clock::now() - began).count()));
  return std::move(pinned->tail);
}

Status LogSender::Follow(LogTail& tail) {
  for (uint64_t end = directory_.log().last_position();;) {
    MutexLock lock(mutex_);
    const bool keeps_up = tail.position() >= end && debt_ == Clock::duration();
    lock.unlock();
    membership_.Change([&](Membership& rules) {
      rules.NoteCopied(backup_, tail.position());
      if (keeps_up) rules.NoteCaughtUp(backup_);
    });
    const bool has_record = tail.AwaitRecord(kIdleInterval);
    end = directory_.log().last_position();
    if (has_record) {
      ASSIGN_OR_RETURN(const LogTail::Records records, tail.Read(kMessageBytes));
      RETURN_IF_ERROR(SendRecords(records));
    } else {
      RETURN_IF_ERROR(Send({}).status());
    }
    failures_ = 0;
  }
}

// A file goes before the record that names it.
Status LogSender::SendRecords(const LogTail::Records& records) {
  const auto send_named_file = [&](Receipt, const LogRecord& record) -> Status {
    if (record.catalog_change.empty()) return OkStatus();
    ASSIGN_OR_RETURN(const Json change, ParseJson(record.catalog_change));
    if (change.value("note", "") != "file") return OkStatus();
    return SendFile(Path(change.at("folder").get<std::string>()) /
                    change.at("file").get<std::string>());
  };
  RETURN_IF_ERROR(records.batch.ForEach(RecordBatch::Check::kHeaders, send_named_file).status());
  membership_.Change([&](Membership& rules) { rules.NoteLogged(records.last_position); });
  v1::CopyRequest request;
  ToProto(records.batch.first, *request.mutable_first_record());
  return SendAll(request, records.batch.bytes, records.memory);
}

Status LogSender::SendFile(const Path& path) {
  const Files& files = directory_.files();
  const auto file = files.Open(directory_.root() / path);
  // A change's file is removed only if no record that is left to send needs it.
  if (!file.ok() && IsLoad(path.begin()->native()) &&
      !files.Exists(directory_.root() / path).value_or(true))
    return OkStatus();
  RETURN_IF_ERROR(file.status());
  v1::CopyRequest request;
  request.set_file(path.native());
  for (uint64_t offset = 0; offset == 0 || request.more(); offset += kMessageBytes) {
    const Outgoing piece(std::min(kMessageBytes, (*file)->size() - offset));
    RETURN_IF_ERROR((*file)->Read(offset, piece.bytes()));
    request.set_more(offset + kMessageBytes < (*file)->size());
    RETURN_IF_ERROR(Send(request, {piece.slice()}).status());
  }
  return OkStatus();
}

Status LogSender::SendAll(v1::CopyRequest request, Bytes contents,
                          const std::shared_ptr<void>& owner) {
  while (!contents.empty()) {
    const Bytes piece = contents.first(std::min(contents.size(), kMessageBytes));
    contents = contents.subspan(piece.size());
    request.set_more(!contents.empty());
    const grpc::Slice slice(
        const_cast<std::byte*>(piece.data()), piece.size(),
        [](void* kept) { delete static_cast<std::shared_ptr<void>*>(kept); },
        new std::shared_ptr<void>(owner));
    RETURN_IF_ERROR(Send(request, {slice}).status());
  }
  return OkStatus();
}

StatusOr<v1::CopyReply> LogSender::Send(v1::CopyRequest request, std::vector<grpc::Slice> values) {
  request.set_awaited(is_awaited());
  for (const grpc::Slice& slice : values) sent_bytes_ += slice.size();
  {
    const MutexLock lock(mutex_);
    if (!waiting_since_) waiting_since_ = Clock::now();
  }
  grpc::ByteBuffer received;
  broke_off_ = !stream_->Write(PackAround(request, std::move(values))) || !stream_->Read(&received);
  if (broke_off_) return Unavailable("the stream broke off");
  v1::CopyReply reply;
  RETURN_IF_ERROR(Unpack(received, reply).status());

  const Clock::time_point now = Clock::now();
  const MutexLock lock(mutex_);
  const Clock::duration late = now - *std::exchange(waiting_since_, std::nullopt) - kPromptAnswer;
  const Clock::duration forgiven = (now - std::exchange(answered_at_, now)) / kTimePerForgiven;
  if (following_)
    debt_ =
        std::min<Clock::duration>(std::max(debt_ - forgiven, {}) + std::max(late, {}), kMostDebt);
  return reply;
}

}  // namespace sparsekv
