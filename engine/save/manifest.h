// The description of a save. Recovery points describe their variables the same way.
// See docs/formats/save.md.
#pragma once

#include <map>
#include <optional>

#include "accessor/accessor.h"
#include "base/json.h"
#include "table/disk_tier.h"
#include "table/partition.h"

namespace sparsekv {

inline constexpr std::string_view kManifestFile = "manifest.json";

struct Part {
  StoredFile file;
  uint64_t rows = 0;
  PartitionRange partitions;
  RowKind row_kind = RowKind::kFull;

  // It holds only keys, which are to be erased.
  bool erased() const { return row_kind == RowKind::kAbsent; }
};

// What one save wrote. Its erasures apply before its rows.
struct Layer {
  uint64_t id = 0;
  std::vector<Part> parts;

  KeyCount keys() const;
};

struct SavedVariable {
  VariableSpec spec;
  uint64_t stored_seed = 0;
  Counters counters;
  uint64_t rows = 0;
  uint64_t waiting_keys = 0;
  bool rows_exact = true;  // Otherwise an upper bound, as after an increment that a score filtered.
  std::vector<Layer> layers;  // A full one, then increments.

  KeyCount keys() const { return {static_cast<int64_t>(rows), static_cast<int64_t>(waiting_keys)}; }
  // Fails unless `found`, which is what all the layers add up to, is what it should have.
  Status CheckCount(KeyCount found) const;
};

using SavedVariables = std::map<std::string, SavedVariable, std::less<>>;

struct Manifest {
  SavedVariables variables;
  std::optional<StoredFile> attachment;

  // Every file that it refers to.
  std::vector<StoredFile> Contents() const;
};

// The decoders throw what CatchBadJson catches. No name that they accept can leave a directory.
Json EncodeSpec(const VariableSpec& spec);
VariableSpec DecodeSpec(const Json& json);
Json Encode(Counters counters);
Counters DecodeCounters(const Json& json);
Json Encode(const StoredFile& file);
StoredFile DecodeFile(const Json& json);
Json Encode(const SavedVariable& variable);
SavedVariable DecodeVariable(const Json& json);
Json Encode(const SavedVariables& variables);
SavedVariables DecodeVariables(const Json& json);

std::string SealManifest(const Manifest& manifest);
StatusOr<Manifest> ReadManifest(const Files& files, const Path& path);

// Both fail with the file's name unless it is as `expected` says.
Status CheckSize(const Files& files, const Path& path, const StoredFile& expected);
Status CheckContents(const Files& files, const Path& path, const StoredFile& expected);
Status CheckChecksum(const Path& path, const StoredFile& expected, uint64_t checksum);

}  // namespace sparsekv
