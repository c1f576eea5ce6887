// The manifest, which describes a save's variables and files. Recovery points describe their
// variables with the same types. See docs/formats/save.md.
#pragma once

#include <map>
#include <optional>

#include "accessor/accessor.h"
#include "base/json.h"
#include "table/disk_tier.h"
#include "table/partition.h"

namespace sparsekv {

inline constexpr std::string_view kManifestFile = "manifest.json";

// One file of a save's rows, all of one row kind.
struct Part {
  StoredFile file;
  uint64_t rows = 0;
  PartitionRange partitions;
  RowKind row_kind = RowKind::kFull;

  // Whether the part lists erased keys instead of rows.
  bool erased() const { return row_kind == RowKind::kAbsent; }
};

// The parts that one save, full or incremental, wrote for a variable. A load applies the layer's
// erasures before its rows.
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
  // If false, `rows` is only an upper bound, as after an increment filtered by min_score.
  bool rows_exact = true;
  std::vector<Layer> layers;  // One full layer, then any increments.

  KeyCount keys() const { return {static_cast<int64_t>(rows), static_cast<int64_t>(waiting_keys)}; }
  // Fails unless `found`, the count after applying all layers, matches the recorded count. Always
  // passes if that count is not exact.
  Status CheckCount(KeyCount found) const;
};

// Joins two servers' counters of one variable. One may lack a write that reached only the other.
Counters Latest(Counters a, Counters b);

using SavedVariables = std::map<std::string, SavedVariable, std::less<>>;

struct Manifest {
  SavedVariables variables;
  std::optional<StoredFile> attachment;
  uint64_t number = 0;  // Of its commit, if that was in S3.

  // Every part, and the attachment.
  std::vector<StoredFile> Contents() const;
  // See ShownSave.
  uint64_t Id() const;
};

// The decoders throw on bad JSON, so call them inside CatchBadJson. They accept only plain file
// names, so a manifest cannot point outside its directory.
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

// The manifest file's text, with its checksum and version.
std::string SealManifest(const Manifest& manifest);
StatusOr<Manifest> ReadManifest(const Files& files, const Path& path);

// Each fails, naming the file, if it differs from `expected`. CheckContents reads the whole file,
// and checks both its size and its checksum. OpenStored checks the size.
StatusOr<std::unique_ptr<InputFile>> OpenStored(const Files& files, const Path& path,
                                                const StoredFile& expected);
Status CheckSize(const Files& files, const Path& path, const StoredFile& expected);
Status CheckContents(const Files& files, const Path& path, const StoredFile& expected);
Status CheckChecksum(const Path& path, const StoredFile& expected, uint64_t checksum);

}  // namespace sparsekv
