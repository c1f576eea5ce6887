#include "table/eviction.h"

#include <numeric>

namespace sparsekv {
namespace {

// Rows sampled for each row evicted.
constexpr double kSampleSize = 16;
// A shard with many cold rows may evict up to this many times its even share.
constexpr double kQuotaSlack = 2;

// The heat at the quantile `share` of the histogram.
uint8_t HeatAt(const HeatHistogram& histogram, double share) {
  const uint64_t wanted = ShareOf(std::reduce(histogram.begin(), histogram.end()), share);
  uint8_t heat = 0;
  for (uint64_t seen = histogram[0]; seen < wanted;) seen += histogram[++heat];
  return heat;
}

StatusOr<size_t> EvictFrom(Table& table, RecordSetId records, DiskTier& disk, double share,
                           uint8_t heat) {
  size_t taken = 0;
  Records dirty(table.record_bytes(records));
  for (const auto& shard : table.shards()) {
    const WriterLock lock(shard->mutex);
    taken += shard->Evict(records, share * kSampleSize, heat, share * kQuotaSlack, dirty);
  }
  const Status written = dirty.empty() ? OkStatus() : disk.Write(table.on_disk(), dirty);

  std::vector<Key> keys(dirty.size());
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = dirty[i].key;
  ASSIGN_OR_RETURN(const KeyBatch batch, KeyBatch::Group(keys, table.tiers().routes()));
  for (size_t i = 0; i < batch.groups(); ++i) {
    Shard& shard = *table.shards()[i];
    const WriterLock lock(shard.mutex);
    shard.FinishWriteBack(batch.group(i), written.ok());
  }
  RETURN_IF_ERROR(written);
  return taken;
}

}  // namespace

StatusOr<size_t> EvictColdRows(std::span<const std::shared_ptr<Table>> tables, DiskTier& disk,
                               size_t bytes, size_t rows) {
  double all_bytes = 1;
  double all_rows = 1;
  for (const auto& table : tables) {
    const TableStats stats = table->stats();
    all_rows += static_cast<double>(stats.records);
    all_bytes += static_cast<double>(stats.record_bytes);
  }
  double share = std::min(1.0, static_cast<double>(bytes) / all_bytes);
  if (rows != 0) share = std::min(share, static_cast<double>(rows) / all_rows);

  // All tables share one heat threshold, so that memory moves from idle tables to busy ones.
  HeatHistogram all{};
  std::vector<size_t> coldest;
  for (const auto& table : tables) {
    HeatHistogram own{};
    for (const auto& shard : table->shards()) {
      const WriterLock lock(shard->mutex);
      shard->Trim();
      shard->SampleHeat(share * kSampleSize, own);
    }
    coldest.push_back(std::find_if(own.begin(), own.end(), [](uint64_t n) { return n != 0; }) -
                      own.begin());
    std::transform(all.begin(), all.end(), own.begin(), all.begin(), std::plus());
  }
  const uint8_t heat = HeatAt(all, std::max(share, 1 / kSampleSize));

  size_t taken = 0;
  for (size_t i = 0; i < tables.size(); ++i) {
    // Leave alone a table that has no cold rows and has not spilled, since spilling ends its fast
    // paths.
    if (coldest[i] > heat && !tables[i]->spilled()) continue;
    if (!tables[i]->StartSpilling()) continue;
    for (const RecordSetId records : kRecordSets) {
      ASSIGN_OR_RETURN(const size_t from_set, EvictFrom(*tables[i], records, disk, share, heat));
      taken += from_set;
    }
  }
  return taken;
}

}  // namespace sparsekv
