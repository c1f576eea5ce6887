// Decides which of RocksDB's files to merge. docs/architecture.md gives the reasons.
//
// Each level holds one sorted run of rows. RocksDB puts a new file just above the highest level
// that it overlaps, so the runs form a stack with the newest on top. Runs of about one size are
// merged into a larger one. Once the runs together are half as large as the bottom level, they are
// drained into it, which frees the space of the rows that they replace.
#pragma once

#include <bitset>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "table/disk_key.h"

namespace sparsekv {

inline constexpr int kLevels = 128;
inline constexpr int kBottomLevel = kLevels - 1;
// A read may have to look in every run. At this many, new files wait for a merge.
inline constexpr size_t kMaxRuns = 40;

using Levels = std::bitset<kLevels>;

struct DiskFile {
  std::string name;
  int level = 0;
  DiskPosition first = 0;
  DiskPosition last = 0;
  uint64_t bytes = 0;
  // RocksDB fills these in a few files at a time after opening. Until then they are 0.
  uint64_t entries = 0;
  uint64_t tombstones = 0;
  bool merging = false;
};

// Moves everything in the levels from `top` to `output` into `output`.
struct Merge {
  int top = 0;
  int output = 0;

  Levels levels() const { return (~Levels() >> (kBottomLevel - output + top)) << top; }
  bool operator==(const Merge&) const = default;
};

// Level 0 may have several runs, since its files may overlap. The bottom level does not count.
size_t CountRuns(std::span<const DiskFile> files);

// The mean size of a row in the files, or 0 if that is not known.
double BytesPerRow(std::span<const DiskFile> files);

// Returns the most useful merge that leaves the `busy` levels alone, if any is due. `lazy` is for a
// load, which neither replaces rows nor reads them: it only keeps the number of runs in bounds.
std::optional<Merge> PlanMerge(std::span<const DiskFile> files, Levels busy, bool lazy);

// Returns sorted positions that cut the database into slices, of about an eighth of it and a few
// GiB at most. Merges end their files there. A later merge can then take one slice at a time, and
// needs only that much spare disk. Fences come from halving ranges, so most stay as the data grows.
std::vector<DiskPosition> FindFences(std::span<const DiskFile> files);

// Returns the first group of the merge's files that overlap one another, reach `from`, and are not
// all in the output level yet. It is empty when the merge is done.
std::vector<DiskFile> NextSlice(std::vector<DiskFile> files, Merge merge, DiskPosition from);

}  // namespace sparsekv
