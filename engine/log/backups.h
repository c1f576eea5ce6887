// What a store needs to know about its backups, while it is a share's primary.
#pragma once

#include "base/status.h"

namespace sparsekv {

// Thread-safe.
class Backups {
 public:
  virtual ~Backups() = default;

  // Waits until every backup that counts has the log up to this position. Returns Stale if the
  // store is no longer the primary.
  virtual Status AwaitCopies(uint64_t position) = 0;
  // The position up to which that is so now.
  virtual uint64_t copied() const = 0;

  // A store may stand in for a share whose copies are all lost, so that the user can load a save.
  // It logs nothing, and gives way to any copy that returns, until it has claimed the share.
  virtual bool standing_in() const = 0;
  // Does nothing unless the store is standing in.
  virtual Status ClaimShare(uint64_t catalog_version) = 0;
  // Whether the store stands in, or the catalog has not changed since the share was claimed.
  virtual bool HasLostRows(uint64_t catalog_version) const = 0;
};

}  // namespace sparsekv
