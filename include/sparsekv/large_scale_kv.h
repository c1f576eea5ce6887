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

// A store in this process.
class LargeScaleKV : public Store {
 public:
  static constexpr uint64_t kMinMemoryBytes = uint64_t{16} << 20;

  // What a read-only store shows. It works on a copy, and never changes the original.
  struct Source {
    std::string path;  // A save, or the data directory of a stopped store.
    // Keeps up with a save, which need not exist yet. Each Read sees one save of all variables.
    bool follow = false;
    // Hears, on a thread of the store's, of each save that it has taken up or could not.
    std::function<void(const absl::Status&)> on_follow = nullptr;
    // Without `follow`: only this variable of a save is needed, and how the opening goes.
    std::string variable = {};
    ProgressCallback progress = nullptr;
  };

  struct Options {
    // Where rows spill and persist. Without it the store is memory only, and a write that needs
    // more than the budget fails. Only this process's user can read what the store puts there.
    std::string dir = {};
    // For the rows, indexes, RocksDB caches and save buffers of all variables. 0 takes half of the
    // machine's or cgroup's memory with `dir`, and three quarters without.
    uint64_t memory_bytes = 0;
    Durability durability = Durability::kLog;
    // Which share of the keys this store holds, when it is one of several servers.
    uint32_t server_index = 0;
    uint32_t server_count = 1;
    // With it, `dir` holds only scratch files, and defaults to the system's temporary directory.
    std::optional<Source> source = std::nullopt;
  };

  static absl::StatusOr<std::unique_ptr<LargeScaleKV>> Open(const Options& options);

 private:
  friend class Engine;  // The only implementation.
  LargeScaleKV() = default;
};

}  // namespace sparsekv
