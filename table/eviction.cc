#include "table/eviction.h"

#include <numeric>

#include "table/write_back.h"

namespace sparsekv {
namespace {

// A pass looks at up to this many rows for each that it evicts.
constexpr double kRowsSeenPerEviction = 16;
// About how many records the hand passes each time that a shard's lock is taken.
constexpr size_t kRecordsPerHold = 8192;

// Returns the heat at the quantile `share` of the histogram, and the share that is no hotter.
std::pair<uint8_t, double> HeatAt(const HeatHistogram& histogram, double share) {
  const uint64_t all = std::reduce(histogram.begin(), histogram.end());
  uint8_t heat = 0;
  uint64_t seen = histogram[0];
  while (seen < ShareOf(all, share)) seen += histogram[++heat];
  return {heat, all == 0 ? 1 : static_cast<double>(seen) / static_cast<double>(all)};
}

// Moves the shard's hands over the fraction `window` of its records, and evicts those that pass
// `test`. Returns how many it chose.
size_t Sweep(ChosenRows& chosen, double window, Shard::EvictionTest test) {
  Shard& shard = *chosen.shard;
  size_t taken = 0;
  for (const RecordSetId id : kRecordSets) {
    for (std::optional<size_t> left; left != 0;) {
      shard.mutex.GiveWay();
      const WriterLock lock(shard.mutex);
      if (!left) left = ShareOf(shard.records(id).size(), window);
      const size_t count = std::min(*left, kRecordsPerHold);
      taken += shard.Evict(id, count, test, chosen.keys);
      *left -= count;
    }
  }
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
    all_bytes += static_cast<double>(stats.memory_bytes);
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
      shard->SampleHeat(share * kRowsSeenPerEviction, own);
    }
    coldest.push_back(std::find_if(own.begin(), own.end(), [](uint64_t n) { return n != 0; }) -
                      own.begin());
    std::transform(all.begin(), all.end(), own.begin(), all.begin(), std::plus());
  }
  const auto [heat, cold_share] = HeatAt(all, std::max(share, 1 / kRowsSeenPerEviction));
  const auto is_cold = [most = heat](const Row& row) { return row.heat <= most; };

  size_t taken = 0;
  std::vector<ChosenRows> chosen;
  for (size_t i = 0; i < tables.size(); ++i) {
    // Leave alone a table that has no cold rows and has not spilled, since spilling ends its fast
    // paths.
    if (coldest[i] > heat && !tables[i]->spilled()) continue;
    if (!tables[i]->StartSpilling()) continue;
    for (const auto& shard : tables[i]->shards()) {
      chosen.push_back({tables[i].get(), shard.get()});
      taken += Sweep(chosen.back(), share / cold_share, is_cold);
    }
  }
  RETURN_IF_ERROR(WriteBack(std::move(chosen), disk));
  return taken;
}

Status EvictTombstones(Table& table, DiskTier& disk, size_t bytes) {
  const auto is_tombstone = [](const Row& row) { return !row.present() && row.dirty(); };
  for (auto shard = table.shards().begin(); shard != table.shards().end();) {
    std::vector<ChosenRows> chosen;
    for (size_t keys = 0; shard != table.shards().end() && keys * sizeof(Row) < bytes; ++shard) {
      chosen.push_back({&table, shard->get()});
      keys += Sweep(chosen.back(), 1, is_tombstone);
    }
    RETURN_IF_ERROR(WriteBack(std::move(chosen), disk));
  }
  return OkStatus();
}

}  // namespace sparsekv
