#include "formats/repeat_finder.h"

#include <absl/container/flat_hash_map.h>

#include "table/partition.h"

namespace sparsekv {
namespace {

constexpr int kBitsPerLevel = 7;
constexpr size_t kBranches = size_t{1} << kBitsPerLevel;
constexpr size_t kPieceBytes = 256 * kKiB;

struct Sighting {
  Key key;
  uint64_t place;
};

}  // namespace

Status RepeatFinder::Add(std::span<const Key> keys, std::span<const uint64_t> places) {
  std::vector<Sighting> sightings(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) sightings[i] = {keys[i], places[i]};
  return all_.Append(std::as_bytes(std::span(sightings)));
}

StatusOr<std::optional<RepeatFinder::Repeat>> RepeatFinder::Find() {
  std::optional<Repeat> earliest;
  RETURN_IF_ERROR(Search(all_, 0, [&](Repeat repeat) {
    if (!earliest || repeat.second_place < earliest->second_place) earliest = repeat;
  }));
  return earliest;
}

StatusOr<std::vector<bool>> RepeatFinder::MarkAll() {
  std::vector<bool> marks;
  RETURN_IF_ERROR(Search(all_, 0, [&](Repeat repeat) {
    if (repeat.second_place >= marks.size()) marks.resize(repeat.second_place + 1);
    marks[repeat.second_place] = true;
  }));
  return marks;
}

// Looks for repeats with a hash map. If the spool has too many distinct keys for memory, splits it
// by the next bits of their hashes, and searches each branch. This ends, because distinct keys have
// distinct hashes.
Status RepeatFinder::Search(Spool& spool, int depth, absl::FunctionRef<void(Repeat)> visit) {
  {
    absl::flat_hash_map<Key, uint64_t> seen;
    const Status status = spool.Replay(kPieceBytes, [&](Bytes piece) -> Status {
      for (const auto [key, place] : SpanOf<Sighting>(piece)) {
        const auto [first, added] = seen.try_emplace(key, place);
        if (!added) visit({first->second, place});
        if (seen.size() > keys_in_memory_) return absl::OutOfRangeError("");
      }
      return OkStatus();
    });
    if (!absl::IsOutOfRange(status)) return status;
  }
  std::vector<Spool> branches;
  branches.reserve(kBranches);
  for (size_t i = 0; i < kBranches; ++i) branches.emplace_back(scratch_);
  RETURN_IF_ERROR(spool.Replay(kPieceBytes, [&](Bytes piece) -> Status {
    for (const Sighting& sighting : SpanOf<Sighting>(piece))
      RETURN_IF_ERROR(
          branches[(HashKey(sighting.key) >> (depth * kBitsPerLevel)) % kBranches].Append(
              BytesOf(sighting)));
    return OkStatus();
  }));
  for (; !branches.empty(); branches.pop_back())
    RETURN_IF_ERROR(Search(branches.back(), depth + 1, visit));
  return OkStatus();
}

}  // namespace sparsekv
