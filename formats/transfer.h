// Imports a user's file into a variable, or exports a variable to one, in bounded memory.
#pragma once

#include "formats/file_kinds.h"
#include "sparsekv/store.h"

namespace sparsekv {

struct TransferOptions {
  // `file.scratch` is where the transfer makes its own scratch directory. Empty means the system's
  // temporary directory.
  FileOptions file;
  // Changes the spec that an import would otherwise use.
  std::function<StatusOr<VariableSpec>(const VariableSpec&)> adjust = nullptr;
  // Is told how an import reads the file, as soon as that is known.
  std::function<void(const std::string&)> describe = [](const std::string&) {};
  // `share` is the progress from 0 to 1. It stays 0 if the total is not known.
  std::function<void(uint64_t rows, double share)> progress = [](uint64_t, double) {};
};

// The result of an import or an export.
struct Transfer {
  uint64_t rows = 0;
  VariableSpec spec;
  std::vector<std::string> left_out;  // Columns of the file that the variable's spec lacks.
  uint64_t repeats = 0;       // Rows of the file that were dropped, since their key came earlier.
  uint64_t unused_names = 0;  // Names that an export left out, since they have no row.
};

// Both replace all of the variable's rows with those of the file at `path`, or change nothing if
// they fail. A variable that already exists keeps its spec.
StatusOr<Transfer> ImportToSave(const std::string& save, const std::string& name,
                                const std::string& path, const TransferOptions& options);
StatusOr<Transfer> Import(Store& store, const std::string& name, const std::string& path,
                          const TransferOptions& options);

StatusOr<Transfer> Export(Store& store, const std::string& name, const std::string& path,
                          const TransferOptions& options);

// Exports straight from a save's parts, without loading them into a store. That works only for a
// sparse variable with no incremental layers, and without names; otherwise it writes nothing and
// returns nullopt.
StatusOr<std::optional<Transfer>> ExportFromParts(const std::string& save, const std::string& name,
                                                  const std::string& path,
                                                  const TransferOptions& options);

}  // namespace sparsekv
