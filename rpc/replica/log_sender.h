// A primary's thread for one backup. It brings the backup up to date, with a recovery point if need
// be, and then sends it the log as that grows. Each message waits for the answer to the last, so
// the writes that come meanwhile travel together.
#pragma once

#include <grpcpp/support/sync_stream.h>

#include "engine/state/data_directory.h"
#include "rpc/client/connection.h"
#include "rpc/replica/live_membership.h"

namespace sparsekv {

// Thread-safe. The directory and the membership must outlive it.
class LogSender {
 public:
  struct Settings {
    uint64_t oldest_start = 0;  // A backup whose log ends before this position is seeded.
    // It was dropped for being slow, and must keep up for a few seconds before writes wait for it.
    bool on_probation = false;
  };

  LogSender(DataDirectory& directory, LiveMembership& membership, ServerId backup,
            std::unique_ptr<Connection> connection, Settings settings);
  // It may wait for a recovery point, unless ended() is true.
  ~LogSender();

  void Cancel();
  bool ended() const { return ended_; }
  std::string address() const { return connection_->address(); }
  // Whether the backup's answers have lately been late by two seconds in all.
  bool IsTooSlow() const;
  // The bytes sent since the last call. It is nothing if writes should not slow down for this
  // backup, since it has shown that that does not help.
  std::optional<uint64_t> TakeSentBytes();

 private:
  using Clock = std::chrono::steady_clock;
  using Stream = grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  void Run();
  Status RunSession();
  Status CatchUpAndFollow();
  // Returns null if the backup's log cannot be continued from this one.
  StatusOr<std::unique_ptr<LogTail>> Resume(const v1::CopyReply& backup);
  StatusOr<std::unique_ptr<LogTail>> Seed();
  Status Follow(LogTail& tail);
  Status SendRecords(const LogTail::Records& records);
  Status SendFile(const Path& path);
  // Sends the contents in as many messages as they need. `owner` keeps them alive.
  Status SendAll(v1::CopyRequest request, Bytes contents, const std::shared_ptr<void>& owner);
  StatusOr<v1::CopyReply> Send(v1::CopyRequest request, std::vector<grpc::Slice> values = {});
  bool is_awaited() const;

  DataDirectory& directory_;
  LiveMembership& membership_;
  const ServerId backup_;
  const std::unique_ptr<Connection> connection_;
  const uint64_t oldest_start_;

  // Used only by the thread.
  std::unique_ptr<Stream> stream_;
  bool broke_off_ = false;
  bool following_ = false;  // The backup is past its set-up, so its answers should be prompt.
  int failures_ = 0;

  mutable Mutex mutex_;
  std::condition_variable cancelled_changed_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  // These two are set while they exist, so that Cancel can reach them.
  grpc::ClientContext* context_ ABSL_GUARDED_BY(mutex_) = nullptr;
  LogTail* tail_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // The sum of the answers' delays, which is slowly forgiven.
  Clock::duration debt_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point answered_at_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  std::optional<Clock::time_point> waiting_since_ ABSL_GUARDED_BY(mutex_);

  std::atomic<uint64_t> sent_bytes_ = 0;
  std::atomic<int> seeds_left_;  // For which writes slow down.
  std::atomic<bool> ended_ = false;
  std::thread thread_;
};

}  // namespace sparsekv
