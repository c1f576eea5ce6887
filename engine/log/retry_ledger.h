// What a store remembers in order to apply a retried write once, and to notice lost ones.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <unordered_map>

#include "base/json.h"
#include "base/mutex.h"

namespace sparsekv {

// Who sent a write. A writer has one write outstanding, and numbers them upwards.
struct Origin {
  uint64_t writer = 0;  // 0 for a write that is never retried.
  uint64_t sequence = 0;
  bool retry = false;
  uint64_t known_position = 0;  // One that the store had reached before the first try.
  // Past it the sender has given up, and may have sent later writes that this must not overtake.
  std::chrono::system_clock::time_point deadline = std::chrono::system_clock::time_point::max();
};

// Proof of an acknowledged write. Positions count a store's writes from 1. Each opening of the
// store is a run with a random id, so a position that was lost and used again is told apart.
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

  // Whether the write was applied. An error if that has been forgotten.
  StatusOr<bool> Applied(const Origin& origin) const;
  // An error if the store no longer has the write that it gave `receipt` for.
  Status CheckReceipt(Receipt receipt) const;

  // 0 for a writer that it does not know.
  uint64_t LastSequence(uint64_t writer) const;

  // Who is in each group of trainers, as JSON that only rpc/ reads.
  using Groups = std::map<std::string, std::string>;
  void SetGroup(const std::string& name, const std::string& json);
  Groups groups() const;

  Json Export() const;
  // Throws what CatchBadJson catches.
  void Import(const Json& json);

 private:
  struct LastWrite {
    uint64_t sequence;
    uint64_t position;
  };

  mutable Mutex mutex_;       // Guards the rest.
  std::deque<Receipt> runs_;  // The last write of each.
  std::unordered_map<uint64_t, LastWrite> writers_;
  Groups groups_;
  uint64_t forgotten_through_ = 0;  // Writers last seen up to this position may be gone.
};

}  // namespace sparsekv
