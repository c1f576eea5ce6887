// One reign of a server as a share's primary. It keeps a LogSender for each backup, makes writes
// wait for them, and says whether the server may answer.
#pragma once

#include <set>

#include "engine/copy/row_check.h"
#include "engine/engine.h"
#include "rpc/client/locate.h"
#include "rpc/replica/brake.h"
#include "rpc/replica/live_membership.h"

namespace sparsekv {

class LogSender;
class NextCopy;

// Thread-safe, except for Start and Stop. Calls in progress may keep it after the store has closed.
class Primary final : public Backups {
 public:
  // The membership must just have begun this reign. `next_copy` must outlive the store's jobs.
  Primary(std::shared_ptr<Engine> store, std::shared_ptr<LiveMembership> membership, uint64_t reign,
          Dialer dial, NextCopy& next_copy);
  ~Primary() override;

  Status Start();
  // Call it after the reign has ended, and before the store is closed.
  void Stop();

  Engine& store() const { return *store_; }
  uint64_t reign() const { return reign_; }
  // Returns Misdirected unless this is surely still the only primary, and no resize has sealed it.
  // A lease that has only lapsed gets `patience` to be renewed. `job` passes the seal if it is that
  // resize's.
  Status CheckLease(std::chrono::milliseconds patience, uint64_t job = 0) const;
  // For a call that may be any job's.
  static constexpr uint64_t kAnyJob = UINT64_MAX;
  // Whether etcd has been out of reach for so long that a stand-in may have claimed the share.
  bool MayBeReplaced() const;

  // Runs this primary's part in a resize or a drain. See ResizeJob.
  Status Rearrange(const std::shared_ptr<GroupHost>& groups, const JobContext& context, Job& job);

  Status AwaitCopies(uint64_t position) override;
  uint64_t copied() const override;
  bool standing_in() const override;
  Status ClaimShare(uint64_t catalog_version) override;
  bool HasLostRows(uint64_t catalog_version) const override;

 private:
  void TendSenders();
  void AdjustBrake();
  void CheckRows();

  const std::shared_ptr<Engine> store_;
  const std::shared_ptr<LiveMembership> membership_;
  const uint64_t reign_;
  const Dialer dial_;
  NextCopy& next_copy_;
  const bool began_standing_in_;
  uint64_t oldest_start_ = 0;  // Set by Start. See LogSender::Settings.
  Brake brake_;

  // Used only by TendSenders and AdjustBrake, on one thread.
  std::map<ServerId, std::unique_ptr<LogSender>> senders_;
  std::vector<std::unique_ptr<LogSender>> cancelled_;
  std::set<ServerId> found_slow_;
  uint64_t log_bytes_ = 0;
  // Used only by CheckRows.
  RowChecker checker_;
  std::vector<ServerId> checked_backups_;

  std::optional<Periodic> tender_;
  std::optional<Periodic> check_timer_;
};

}  // namespace sparsekv
