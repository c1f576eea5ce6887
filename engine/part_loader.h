// Fills a new variable from part files.
#pragma once

#include "engine/catalog.h"
#include "engine/manifest.h"

namespace sparsekv {

struct PartSource {
  const Files& files;
  // Where the file of this name is.
  absl::FunctionRef<StatusOr<Path>(const std::string&)> locate;
  // Hears how many more rows are done. An error stops the load.
  absl::FunctionRef<Status(uint64_t rows)> progress;
};

struct PartLoading {
  bool weights_only = false;
  Key key_offset = 0;
  // The parts are a recovery point's, and replace rows that the disk may already have.
  bool over_disk_rows = false;
};

// Takes the rows in this store's share of the keys. No other thread may use `variable` yet.
Status LoadParts(const PartSource& source, const SavedVariable& saved, const PartLoading& how,
                 const VariablePtr& variable);

}  // namespace sparsekv
