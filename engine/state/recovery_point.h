// A store at one position of its log: the dirty rows as part files, and a checkpoint of the disk
// tier. See docs/formats/data-directory.md.
#pragma once

#include "engine/save/manifest.h"
#include "engine/state/store_state.h"

namespace sparsekv {

inline constexpr std::string_view kRecoveryFile = "recovery.json";
inline constexpr std::string_view kRecoveryDraftFile = "recovery.tmp";
inline constexpr std::string_view kPointPrefix = "point-";
inline constexpr std::string_view kLogDirectory = "log";

struct RecoveryPoint {
  struct Member {
    std::string name;
    SavedVariable saved;
    TableId table = 0;
    uint32_t epoch = 0;
    bool spilled = false;
  };

  uint32_t server_index = 0;
  uint32_t server_count = 1;
  uint64_t number = 0;  // 0 is the empty store, which has no directory.
  uint64_t position = 0;
  std::string ledger;  // JSON, or empty.
  std::vector<Member> members;
  std::vector<StoredFile> rocksdb_files;
  uint32_t version = 0;  // Of the format. Set by ReadRecoveryPoint.

  Path DirectoryIn(const Path& root) const {
    return root / fmt::format("{}{}", kPointPrefix, number);
  }
  Path RocksDbIn(const Path& root) const { return DirectoryIn(root) / "rocksdb"; }
};

StatusOr<RecoveryPoint> ReadRecoveryPoint(const Files& files, const Path& root);
// Makes `point` the current one. After an error it may or may not be.
Status CommitRecoveryPoint(const Files& files, const Path& root, const RecoveryPoint& point);

// Writes and syncs the files of the point with this number while the store goes on, and fills in
// the rest of `point`. `log` gets a segment that ends at its position.
Status WriteRecoveryPoint(const Files& files, const Path& root, StoreState& state, Log& log,
                          RecoveryPoint& point);

// The two halves of opening: before the disk tier is opened on `live`, and after.
Status RestoreDiskTier(const Files& files, const Path& root, const RecoveryPoint& point,
                       const Path& live);
Status RestoreVariables(const Files& files, const Path& root, const RecoveryPoint& point,
                        StoreState& state, const RowProgress& progress);

}  // namespace sparsekv
