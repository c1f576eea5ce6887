// What a server says about its place in the cluster, and the view that a client forms from that.
#pragma once

#include "engine/request/requests.h"
#include "engine/state/open_changes.h"

namespace sparsekv {

// Writes that a client knows a server to have had.
struct Evidence {
  std::vector<Receipt> receipts;
  Sequences witnesses;  // From the other servers. See RetryLedger::Witness.
};

struct Standing {
  uint64_t run = 0;  // See Receipt.
  uint64_t position = 0;
  uint64_t catalog_stamp = 0;
  uint64_t variables = 0;
  // It belongs to no cluster: it is read-only, or is a store that this process uses directly.
  bool exempt = false;
  bool began_blank = false;     // It was in no cluster when this run began.
  OpenChanges::Report changes;  // The cluster's record has no shares here.
  SharedWrite witness;
  // The answers to the evidence.
  bool lacks_receipt = false;
  bool lacks_witness = false;
  bool stands_in = false;  // See Backups::HasLostRows.

  const ClusterRecord& cluster() const { return changes.cluster; }
  // Whether it has logged its last change, and not yet synced that.
  bool unsynced() const;
};

// Fills in every field but `exempt`, `began_blank` and `stands_in`.
Standing StandingOf(StoreState& state, const OpenChanges& changes, const Evidence& evidence);
// Whether all servers have finished the same changes.
bool InStep(std::span<const Standing> servers);

Json Encode(const Standing& standing);
// Throws on bad JSON, so call it inside CatchBadJson.
Standing DecodeStanding(const Json& json);
StatusOr<Standing> ParseStanding(std::string_view text);

// A client's receipts from one server, within one epoch. Thread-safe.
class Receipts {
 public:
  explicit Receipts(uint64_t known_position) : known_position_(known_position) {}

  // Only the replies to writes and jobs have `without_etcd`. See WriteReply in the protocol.
  void Keep(Receipt receipt, std::optional<bool> without_etcd = std::nullopt);
  std::vector<Receipt> All() const;
  // A position that the server's log has reached.
  uint64_t known_position() const;
  // Call it if the server lacks these writes after another client's load or accepted loss. Returns
  // whether they may have been made after that, by a primary that was cut off. The answer changes
  // to false once the cluster's epoch has risen again.
  bool MayPostdate(uint64_t epoch);

 private:
  mutable Mutex mutex_;
  // The latest receipt from each of the server's last few runs.
  std::vector<Receipt> receipts_ ABSL_GUARDED_BY(mutex_);
  uint64_t known_position_ ABSL_GUARDED_BY(mutex_);
  bool latest_without_etcd_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<uint64_t> missed_in_epoch_ ABSL_GUARDED_BY(mutex_);
};

// The cluster as a client last found it. Every call names the run and the stamp that the view has
// for its server, which answers Stale if it has restarted or the call's variables have changed. So
// the cached schemas need no other expiry. Thread-safe once it is shared.
class View {
 public:
  std::vector<Standing> servers;
  std::vector<std::shared_ptr<Receipts>> receipts;
  // An error if some server has lost rows. Only the calls that end that state get such a view.
  Status loss;
  // The highest epoch that the client has seen.
  uint64_t epoch = 0;
  // Set once a server has answered Stale.
  mutable std::atomic<bool> outdated = false;

  // Null if it is not cached.
  std::shared_ptr<const KnownSchema> FindSchema(std::string_view name) const;
  // `schema` must come from a call that was made with this view.
  void KeepSchema(std::string_view name, std::shared_ptr<const KnownSchema> schema) const;

 private:
  mutable Mutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const KnownSchema>, std::less<>> schemas_
      ABSL_GUARDED_BY(mutex_);
};

using ViewPtr = std::shared_ptr<const View>;

}  // namespace sparsekv
