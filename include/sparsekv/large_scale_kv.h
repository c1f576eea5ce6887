// Opens a store in this process, in memory or backed by a directory.
#pragma once

#include <memory>

#include "sparsekv/store.h"

namespace sparsekv {

// What an acknowledged write survives.
enum class Durability : uint8_t {
  kLog,   // A crash of the process. After power loss, all but about the last second.
  kSync,  // Power loss.
  kNone,  // A clean close. After a crash the store is at its last recovery point.
};

// A Store that holds its rows itself. A Server can share it with other processes.
class LargeScaleKV : public Store {
 public:
  static constexpr uint64_t kMinMemoryBytes = uint64_t{16} << 20;

  // Where a read-only store gets its rows. It works on a copy, and never changes the original.
  struct Source {
    // A save, the data directory of a stopped store, or a folder that has the data directories of
    // all of a store's stopped servers, as server-0, server-1 and so on.
    std::string path;
    // Loads each new save that appears at `path`, which need not exist yet. Each Read sees all
    // variables from the same save.
    bool follow = false;
    // Gets the outcome of each attempt to load a new save. It may run on a background thread.
    std::function<void(const absl::Status&)> on_follow = nullptr;
    // Both apply only to a save that is not followed. `variable`, if set, is the only one to load.
    // `progress` reports on the load during Open.
    std::string variable = {};
    ProgressCallback progress = nullptr;
    // Accepts the data directory of one of several servers, which has only a part of each table.
    bool partial = false;
  };

  struct Options {
    // Where rows spill and persist. Without it the store is memory only, and a write that needs
    // more than the budget fails. Only this process's user can read what the store puts there.
    std::string dir = {};
    // The memory budget for the rows, indexes, RocksDB caches and save buffers of all variables. 0
    // takes half of the machine's or cgroup's memory with `dir`, and three quarters without.
    uint64_t memory_bytes = 0;
    Durability durability = Durability::kLog;
    // Which share of the keys this store holds, when it is one of several servers.
    uint32_t server_index = 0;
    uint32_t server_count = 1;
    // Makes the store read-only. `dir` then holds only scratch files, and defaults to the system's
    // temporary directory.
    std::optional<Source> source = std::nullopt;
  };

  static absl::StatusOr<std::unique_ptr<LargeScaleKV>> Open(const Options& options);

 private:
  friend class Engine;  // The only implementation.
  LargeScaleKV() = default;
};

}  // namespace sparsekv
