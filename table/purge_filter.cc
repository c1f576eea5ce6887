#include "table/purge_filter.h"

#include <rocksdb/compaction_filter.h>
#include <rocksdb/options.h>

#include <optional>

#include "table/disk_key.h"

namespace sparsekv {
namespace {

// Serves one compaction, on one thread.
class Filter final : public rocksdb::CompactionFilter {
 public:
  explicit Filter(const PurgeFilter& purged) : purged_(purged) {}
  const char* Name() const override { return "SparsekvPurgeFilter"; }

  Decision FilterV2(int /*level*/, const rocksdb::Slice& key, ValueType /*type*/,
                    const rocksdb::Slice& /*value*/, std::string* /*new_value*/,
                    std::string* skip_until) const override {
    const TableId table = DiskKey::TableOf(key.data());
    if (table == last_kept_ || !purged_.Contains(table)) {
      last_kept_ = table;
      return Decision::kKeep;
    }
    *skip_until = DiskKey(table + 1, 0).bytes();
    return Decision::kRemoveAndSkipUntil;
  }

 private:
  const PurgeFilter& purged_;
  // Avoids taking the lock for every key of a live table.
  mutable std::optional<TableId> last_kept_;
};

class Factory final : public rocksdb::CompactionFilterFactory {
 public:
  explicit Factory(const PurgeFilter& purged) : purged_(purged) {}
  const char* Name() const override { return "SparsekvPurgeFilterFactory"; }

  std::unique_ptr<rocksdb::CompactionFilter> CreateCompactionFilter(
      const rocksdb::CompactionFilter::Context& /*context*/) override {
    return std::make_unique<Filter>(purged_);
  }

 private:
  const PurgeFilter& purged_;
};

}  // namespace

void PurgeFilter::Install(rocksdb::Options& options) const {
  options.compaction_filter_factory = std::make_shared<Factory>(*this);
}

void PurgeFilter::Add(TableId table) {
  const MutexLock lock(mutex_);
  purged_.insert(table);
}

bool PurgeFilter::Contains(TableId table) const {
  const MutexLock lock(mutex_);
  return purged_.contains(table);
}

}  // namespace sparsekv
