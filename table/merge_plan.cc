#include "table/merge_plan.h"

#include <algorithm>
#include <array>

namespace sparsekv {
namespace {

constexpr size_t kRunsPerMerge = 8;
constexpr size_t kRunsPerLazyMerge = 16;
// A run that is more than this many times as large as those above it waits for a later merge.
constexpr uint64_t kLikeSize = 3;
constexpr uint64_t kLeastDrainBytes = 64 * kKiB;
// Runs that arrive during a merge stay above the levels that it empties, so the stack rises. Above
// kHighLevel they are merged down across such a gap when that is cheap, and above kCrowdedLevel at
// any cost.
constexpr int kHighLevel = kLevels / 2;
constexpr int kCrowdedLevel = 16;
constexpr int kGapLevels = 8;
// A drain takes long, so it leaves some levels in which to merge new runs meanwhile. That matters
// for a database of an earlier release, whose rows are all in the first seven levels.
constexpr int kHighestDrainedLevel = 4;

constexpr double kLeastSliceBytes = 64 * kMiB;
constexpr double kMostSliceBytes = 4 * kGiB;

struct Level {
  size_t runs = 0;
  uint64_t bytes = 0;
  uint64_t tombstones = 0;
};
using Stack = std::array<Level, kLevels>;

Stack StackOf(std::span<const DiskFile> files) {
  Stack stack{};
  for (const DiskFile& file : files) {
    Level& level = stack[file.level];
    const auto shares_first_key = [&](const DiskFile& other) {
      return other.level == 0 && other.first <= file.first && file.first <= other.last;
    };
    level.runs = std::max<size_t>(
        level.runs, file.level == 0 ? std::ranges::count_if(files, shares_first_key) : 1);
    level.bytes += file.bytes;
    level.tombstones += file.tombstones;
  }
  return stack;
}

std::optional<Merge> PlanDrain(const Stack& stack, Levels busy, double bytes_per_row) {
  if (busy[kBottomLevel]) return std::nullopt;
  Merge drain{kBottomLevel, kBottomLevel};
  double weight = 0;
  for (int level = kBottomLevel - 1; level >= kHighestDrainedLevel && !busy[level]; --level) {
    if (stack[level].runs != 0) drain.top = level;
    // A tombstone counts as two rows, so erasing a quarter of the rows starts a drain.
    weight += static_cast<double>(stack[level].bytes) +
              2 * bytes_per_row * static_cast<double>(stack[level].tombstones);
  }
  const uint64_t enough = std::max(stack[kBottomLevel].bytes / 2, kLeastDrainBytes);
  return weight >= static_cast<double>(enough) ? std::optional(drain) : std::nullopt;
}

// Returns a merge of the first `least_runs` or more neighbouring runs of about one size, into the
// lowest of the empty levels below them. With `any_size`, it takes all runs down to a busy level.
std::optional<Merge> PlanGroup(const Stack& stack, Levels busy, size_t least_runs, bool any_size) {
  for (int top = 0; top < kBottomLevel; ++top) {
    if (stack[top].runs == 0 || busy[top]) continue;
    size_t runs = stack[top].runs;
    uint64_t largest = stack[top].bytes / runs;
    int end = top + 1;
    for (; end < kBottomLevel && !busy[end]; ++end) {
      if (!any_size && stack[end].bytes > kLikeSize * largest) break;
      largest = std::max(largest, stack[end].bytes);
      runs += stack[end].runs;
    }
    // RocksDB cannot end a file at a fence in level 0, so no merge writes there.
    if (runs >= least_runs && end > 1) return Merge{top, end - 1};
    top = end - 1;
  }
  return std::nullopt;
}

std::optional<Merge> PlanDescent(const Stack& stack, Levels busy) {
  int top = 0;
  while (top < kHighLevel && stack[top].runs == 0) ++top;
  if (top == kHighLevel) return std::nullopt;
  uint64_t bytes = 0;
  for (int level = top, last_run = top; level <= kBottomLevel && !busy[level]; ++level) {
    if (stack[level].runs == 0 && level != kBottomLevel) continue;
    const bool cheap = kLikeSize * bytes <= stack[level].bytes;
    if (level - last_run > kGapLevels && (cheap || top < kCrowdedLevel))
      return Merge{top, level - 1};
    bytes += stack[level].bytes;
    last_run = level;
  }
  return std::nullopt;
}

void AddFences(std::span<const DiskFile> files, DiskPosition first, DiskPosition width,
               double slice_bytes, std::vector<DiskPosition>& fences) {
  double bytes = 0;
  for (const DiskFile& file : files) {
    const DiskPosition from = std::max(file.first, first);
    const DiskPosition until = std::min(file.last + 1, first + width);
    if (from >= until) continue;
    // Keys are hashes, so a file's rows are spread evenly over its range.
    bytes += static_cast<double>(file.bytes) * static_cast<double>(until - from) /
             static_cast<double>(file.last + 1 - file.first);
  }
  if (bytes <= slice_bytes || width == 1) return;
  AddFences(files, first, width / 2, slice_bytes, fences);
  fences.push_back(first + width / 2);
  AddFences(files, first + width / 2, width / 2, slice_bytes, fences);
}

}  // namespace

double BytesPerRow(std::span<const DiskFile> files) {
  double bytes = 0;
  double rows = 0;
  for (const DiskFile& file : files) {
    if (file.entries == 0 || file.tombstones != 0) continue;
    bytes += static_cast<double>(file.bytes);
    rows += static_cast<double>(file.entries);
  }
  return rows == 0 ? 0 : bytes / rows;
}

size_t CountRuns(std::span<const DiskFile> files) {
  const Stack stack = StackOf(files);
  size_t runs = 0;
  for (int level = 0; level < kBottomLevel; ++level) runs += stack[level].runs;
  return runs;
}

std::optional<Merge> PlanMerge(std::span<const DiskFile> files, Levels busy, bool lazy) {
  const Stack stack = StackOf(files);
  if (const auto drain = PlanDrain(stack, busy, BytesPerRow(files)); drain && !lazy) return drain;
  const bool full = CountRuns(files) >= kMaxRuns;
  const size_t least_runs = lazy && !full ? kRunsPerLazyMerge : kRunsPerMerge;
  if (const auto group = PlanGroup(stack, busy, least_runs, /*any_size=*/false)) return group;
  if (const auto descent = PlanDescent(stack, busy)) return descent;
  return full ? PlanGroup(stack, busy, kRunsPerMerge, /*any_size=*/true) : std::nullopt;
}

std::vector<DiskPosition> FindFences(std::span<const DiskFile> files) {
  double bytes = 0;
  for (const DiskFile& file : files) bytes += static_cast<double>(file.bytes);
  std::vector<DiskPosition> fences;
  // With an eighth as the limit, rounding would decide whether each eighth is halved.
  AddFences(files, 0, kEndOfDisk, std::clamp(bytes / 6, kLeastSliceBytes, kMostSliceBytes), fences);
  return fences;
}

std::vector<DiskFile> NextSlice(std::vector<DiskFile> files, Merge merge, DiskPosition from) {
  std::erase_if(files, [&](const DiskFile& file) {
    return file.level < merge.top || file.level > merge.output;
  });
  std::ranges::sort(files, {}, &DiskFile::first);
  for (auto first = files.begin(), end = first; first != files.end(); first = end) {
    DiskPosition last = first->last;
    bool unmerged = false;
    for (; end != files.end() && end->first <= last; ++end) {
      last = std::max(last, end->last);
      unmerged |= end->level != merge.output;
    }
    if (unmerged && last >= from) return {first, end};
  }
  return {};
}

}  // namespace sparsekv
