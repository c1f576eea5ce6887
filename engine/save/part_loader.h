// Fills a new variable from part files.
#pragma once

#include "engine/save/manifest.h"
#include "engine/save/replay_parts.h"
#include "engine/variable/catalog.h"

namespace sparsekv {

// Called with the number of rows done since the last call. Returning an error stops the work.
using RowProgress = std::function<Status(uint64_t rows)>;

// Where parts are read from, and whom to tell about them.
struct PartSource {
  static PartSource In(const Files& files, const Path& directory, RowProgress progress);

  const Files& files;
  // Returns the path of the part with this name. It may be called on another thread.
  std::function<StatusOr<Path>(const std::string&)> locate;
  RowProgress progress;
  ReplayParts* replay_parts = nullptr;  // If set, gets a copy of each part that is read.
  Table* erasures = nullptr;            // If set, gets an empty row for each erased key.
};

struct PartLoading {
  bool weights_only = false;
  // Added to every key, for a dense variable that is loaded under another name.
  Key key_offset = 0;
  // Set for a recovery point's parts, whose rows replace any that the table has on disk.
  bool over_disk_rows = false;
  Leniency leniency = {};
};

// The parts that may have keys in `range`, in the order in which they apply.
std::vector<const Part*> PartsToLoad(const SavedVariable& saved, const PartLoading& how,
                                     PartitionRange range);

// Loads the saved rows whose keys this server owns. No other thread may use `variable` yet.
Status LoadParts(const PartSource& source, const SavedVariable& saved, const PartLoading& how,
                 const VariablePtr& variable);

}  // namespace sparsekv
