// Writes and restores recovery points. A recovery point is the store as it was at one log position:
// the dirty rows as parts, and a RocksDB checkpoint of the spilled rows. See
// docs/formats/data-directory.md.
#pragma once

#include "engine/save/manifest.h"
#include "engine/state/store_state.h"

namespace sparsekv {

inline constexpr std::string_view kRecoveryFile = "recovery.json";
inline constexpr std::string_view kRecoveryDraftFile = "recovery.tmp";
inline constexpr std::string_view kPointPrefix = "point-";
inline constexpr std::string_view kLogDirectory = "log";

struct RecoveryPoint {
  struct Entry {
    std::string name;
    SavedVariable saved;
    TableId table = 0;
    uint32_t epoch = 0;
    bool spilled = false;
    uint64_t made_by = 0;
  };

  uint32_t server_index = 0;
  uint32_t server_count = 1;
  uint64_t number = 0;  // Number 0 stands for a new, empty store, and has no directory.
  uint64_t position = 0;
  std::string ledger;  // RetryLedger::Export as text, or empty.
  ClusterRecord cluster;
  std::vector<Entry> variables;
  std::vector<StoredFile> rocksdb_files;
  uint32_t version = 0;  // The format's version. Set by ReadRecoveryPoint.

  Path DirectoryIn(const Path& root) const {
    return root / fmt::format("{}{}", kPointPrefix, number);
  }
  Path RocksDbIn(const Path& root) const { return DirectoryIn(root) / "rocksdb"; }
};

StatusOr<RecoveryPoint> ReadRecoveryPoint(const Files& files, const Path& root);
// Makes `point` the one that the next opening restores. After an error, it may or may not be.
Status CommitRecoveryPoint(const Files& files, const Path& root, const RecoveryPoint& point);

// Writes and syncs a recovery point's files while writes go on. The caller sets the point's server
// and number, and this fills in the other fields. It ends the log's segment at the cut.
Status WriteRecoveryPoint(const Files& files, const Path& root, StoreState& state, Log& log,
                          RecoveryPoint& point);

// Restoring takes two calls. RestoreDiskTier puts the checkpoint's files in the directory `live`,
// and calls `open`, which opens the disk tier there. The caller then calls RestoreVariables.
Status RestoreDiskTier(const Files& files, const Path& root, const RecoveryPoint& point,
                       const Path& live, absl::FunctionRef<Status()> open);
Status RestoreVariables(const Files& files, const Path& root, const RecoveryPoint& point,
                        StoreState& state, const RowProgress& progress);

}  // namespace sparsekv
