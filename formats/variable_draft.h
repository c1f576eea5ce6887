// Builds a save of one variable from rows that come in batches. A store can then load the save,
// which replaces all of the variable's rows at once.
#pragma once

#include "engine/request/requests.h"
#include "engine/save/draft_save.h"
#include "engine/save/part_file.h"

namespace sparsekv {

// Not thread-safe. If it is destroyed before Commit, the directory stays as it was.
class VariableDraft {
 public:
  // `variable` gives the spec, the seed and the counters, and has no rows yet. No part will have
  // rows of two of the `servers`, so that an upload sends each server only its own.
  static StatusOr<std::unique_ptr<VariableDraft>> Begin(const SaveDirectory& directory,
                                                        std::string name, SavedVariable variable,
                                                        uint32_t servers);
  VariableDraft(SaveDirectory directory, std::string name, SavedVariable variable, uint32_t servers,
                uint64_t id);

  // Adds the rows that this assign would create. It must have passed CheckValues, and no key may
  // come twice in the draft. With `waiting`, the keys only wait for admission.
  Status Add(const WriteOp& assign, bool waiting = false);
  Status Commit();

  Schema schema() const { return {accessor_.spec(), accessor_.columns()}; }
  uint64_t rows() const { return saved_.rows; }

 private:
  Status WriteParts(Records& records);

  const SaveDirectory directory_;
  const std::string name_;
  SavedVariable saved_;
  const Accessor accessor_;
  // Order matters: `parts_` must stop writing before `draft_` deletes unfinished parts.
  std::unique_ptr<DraftSave> draft_;
  PartWriter parts_;
  const Routes routes_;
  const size_t part_bytes_;
  std::vector<Records> unwritten_;  // For each server, the rows that are in no part yet.
  size_t dropped_ = 0;              // How many parts have been dropped from the page cache.
};

}  // namespace sparsekv
