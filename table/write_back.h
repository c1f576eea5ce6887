// Writes the dirty rows that a pass of eviction has chosen, of all tables, as one sorted run.
#pragma once

#include "table/table.h"

namespace sparsekv {

// The rows of one shard that Shard::Evict has marked for writing.
struct ChosenRows {
  const Table* table = nullptr;
  Shard* shard = nullptr;
  std::vector<Key> keys = {};
};

// Calls Shard::FinishWriteBack for every row, also after a failure.
Status WriteBack(std::vector<ChosenRows> chosen, DiskTier& disk);

}  // namespace sparsekv
