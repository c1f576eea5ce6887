// What a store remembers about past writes, so that it applies a retried write only once, and can
// tell a client when acknowledged writes were lost.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <set>
#include <unordered_map>

#include "base/json.h"
#include "base/mutex.h"

namespace sparsekv {

// Who sent a write. A writer sends one write at a time, with increasing sequence numbers.
struct Origin {
  uint64_t writer = 0;  // 0 for a write that is never retried.
  uint64_t sequence = 0;
  bool retry = false;
  uint64_t known_position = 0;  // A log position that the store had reached before the first try.
  // After this time the write is refused: the sender has given up on it, and may have sent newer
  // writes that it would overwrite.
  std::chrono::system_clock::time_point deadline = std::chrono::system_clock::time_point::max();
  uint32_t servers = 1;  // How many servers the write goes to.
  // The write is refused if its variables have changed since the catalog had this stamp.
  uint64_t catalog_stamp = UINT64_MAX;
};

// For each writer, the sequence number of one of its writes.
using Sequences = std::map<uint64_t, uint64_t>;

// A write that goes to several servers.
struct SharedWrite {
  uint64_t writer = 0;
  uint64_t sequence = 0;
  uint32_t servers = 0;
};

Json Encode(const SharedWrite& write);
// Throws on bad JSON, so call it inside CatchBadJson.
SharedWrite DecodeSharedWrite(const Json& json);

// Proof of an acknowledged write. Positions number a store's writes from 1. A run lasts from one
// opening of the store to the next, and has a random id. If a crash loses a write and its position
// is used again, the run tells the two apart.
struct Receipt {
  uint64_t run = 0;
  uint64_t position = 0;
};

// Thread-safe.
class RetryLedger {
 public:
  static constexpr size_t kMaxWriters = 65536;

  void Note(Receipt receipt, const Origin& origin);
  Receipt Latest() const;
  // The last receipt of each recent run, oldest first.
  std::vector<Receipt> Runs() const;
  // The position up to which another store, which has these runs, has the same changes as this one.
  uint64_t SharedPrefix(std::span<const Receipt> runs) const;

  // Whether the write was already applied. Fails if the writer has been forgotten, so that the
  // ledger cannot tell, or if the write is torn.
  StatusOr<bool> Applied(const Origin& origin) const;
  // An error if the store no longer has the write that it gave `receipt` for.
  Status CheckReceipt(Receipt receipt) const;

  // The sequence number of the writer's last write, or 0 for an unknown writer.
  uint64_t LastSequence(uint64_t writer) const;

  // The shared writes that other servers may still lack: each writer's last, unless it is from
  // before one of the next two calls.
  std::vector<SharedWrite> OpenWrites() const;
  // For a cut, at which all open writes were whole except `partial`.
  void CloseOpenWrites(const Sequences& partial);
  void ForgetOpenWrites();
  // Notes that the variable is dropped or loaded while these writes are half done. They count as
  // having come before that, so their parts that arrive later must skip it. A restart forgets this.
  void Overtake(const Sequences& writes, const std::string& variable);
  bool IsOvertaken(const Origin& origin, std::string_view variable) const;

  // A recent write that all of its servers have acknowledged, since its writer has sent a later
  // one. A server that lacks it has gone back in time. Its `servers` is 0 if there is none.
  SharedWrite Witness() const;
  void ForgetWitness();
  // Whether the store surely does not have this write.
  bool Lacks(uint64_t writer, uint64_t sequence) const;

  // The members of each group of trainers, by group name, as JSON that only rpc/ reads.
  using Groups = std::map<std::string, std::string>;
  void SetGroup(const std::string& name, const std::string& json);
  Groups groups() const;

  Json Export() const;
  // Throws on bad JSON, so call it inside CatchBadJson.
  void Import(const Json& json);

  // These three serve a resize. Merge joins all servers' exports from one cut, and Adopt gives the
  // result to a new store. Both throw on bad JSON.
  static Json Merge(std::span<const Json> exports);
  void Adopt(const Json& merged);
  // Whether the writer's last write had reached only some servers at a resize. It can never be
  // finished, since its parts no longer match the servers.
  bool IsTorn(uint64_t writer) const;

 private:
  struct LastWrite {
    uint64_t sequence;
    uint64_t position;
    bool torn = false;
  };

  mutable Mutex mutex_;
  std::deque<Receipt> runs_ ABSL_GUARDED_BY(mutex_);  // The last receipt of each run, oldest first.
  std::unordered_map<uint64_t, LastWrite> writers_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, SharedWrite> open_writes_ ABSL_GUARDED_BY(mutex_);  // By writer.
  // By writer, the open writes that a cut has stopped waiting for.
  std::unordered_map<uint64_t, SharedWrite> partial_writes_ ABSL_GUARDED_BY(mutex_);
  SharedWrite witness_ ABSL_GUARDED_BY(mutex_);
  // By writer, sequence and variable.
  std::set<std::tuple<uint64_t, uint64_t, std::string>> overtaken_ ABSL_GUARDED_BY(mutex_);
  Groups groups_ ABSL_GUARDED_BY(mutex_);
  // A writer whose last write was at or before this position may have been forgotten.
  uint64_t forgotten_through_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sparsekv
