// Fills a new variable from part files.
#pragma once

#include "engine/save/manifest.h"
#include "engine/save/replay_parts.h"
#include "engine/variable/catalog.h"

namespace sparsekv {

// Hears how many more rows are done. An error stops the work.
using RowProgress = std::function<Status(uint64_t rows)>;

struct PartSource {
  static PartSource In(const Files& files, const Path& directory, RowProgress progress);

  const Files& files;
  // Where the file of this name is. Runs on another thread.
  std::function<StatusOr<Path>(const std::string&)> locate;
  RowProgress progress;
  ReplayParts* kept = nullptr;  // Gets each part that is read.
  Table* erasures = nullptr;    // Gets an empty row for each key that is erased.
};

struct PartLoading {
  bool weights_only = false;
  Key key_offset = 0;
  // The parts are a recovery point's, and replace rows that the disk may already have.
  bool over_disk_rows = false;
  Leniency leniency = {};
};

// The parts that may have keys in `range`, in the order in which they apply.
std::vector<const Part*> PartsToLoad(const SavedVariable& saved, const PartLoading& how,
                                     PartitionRange range);

// Takes the rows in this store's share of the keys. No other thread may use `variable` yet.
Status LoadParts(const PartSource& source, const SavedVariable& saved, const PartLoading& how,
                 const VariablePtr& variable);

}  // namespace sparsekv
