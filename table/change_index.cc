#include "table/change_index.h"

#include <rocksdb/options.h>
#include <rocksdb/table_properties.h>

#include "table/disk_key.h"

namespace sparsekv {
namespace {

// Its value is an array of NewestChange.
constexpr const char* kProperty = "sparsekv.epochs";

struct NewestChange {
  TableId table;
  uint32_t epoch;
};

// Serves one file, on one thread.
class Collector final : public rocksdb::TablePropertiesCollector {
 public:
  const char* Name() const override { return kProperty; }

  rocksdb::Status AddUserKey(const rocksdb::Slice& key, const rocksdb::Slice& value,
                             rocksdb::EntryType /*type*/, rocksdb::SequenceNumber /*sequence*/,
                             uint64_t /*file_size*/) override {
    const TableId table = DiskKey::TableOf(key.data());
    if (changes_.empty() || changes_.back().table != table) changes_.push_back({table, 0});
    // A tombstone has no epoch.
    const uint32_t epoch = value.size() < sizeof(Row)
                               ? UINT32_MAX
                               : LoadUnaligned<uint32_t>(value.data() + offsetof(Row, epoch));
    changes_.back().epoch = std::max(changes_.back().epoch, epoch);
    return rocksdb::Status::OK();
  }
  rocksdb::Status Finish(rocksdb::UserCollectedProperties* properties) override {
    properties->emplace(kProperty, AsText(std::as_bytes(std::span(changes_))));
    return rocksdb::Status::OK();
  }
  rocksdb::UserCollectedProperties GetReadableProperties() const override { return {}; }

 private:
  std::vector<NewestChange> changes_;
};

class Factory final : public rocksdb::TablePropertiesCollectorFactory {
 public:
  const char* Name() const override { return kProperty; }
  rocksdb::TablePropertiesCollector* CreateTablePropertiesCollector(Context /*context*/) override {
    return new Collector;
  }
};

}  // namespace

void InstallChangeIndex(rocksdb::Options& options) {
  options.table_properties_collector_factories.push_back(std::make_shared<Factory>());
}

bool MayHaveChanges(const rocksdb::TableProperties& file, TableId table, uint32_t since) {
  const auto found = file.user_collected_properties.find(kProperty);
  if (found == file.user_collected_properties.end()) return true;
  for (std::string_view rest = found->second; rest.size() >= sizeof(NewestChange);
       rest.remove_prefix(sizeof(NewestChange))) {
    const auto change = LoadUnaligned<NewestChange>(rest.data());
    if (change.table == table && change.epoch >= since) return true;
  }
  return false;
}

}  // namespace sparsekv
