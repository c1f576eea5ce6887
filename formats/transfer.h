// Between a variable and a user's file, in bounded memory.
#pragma once

#include "formats/file_kinds.h"
#include "sparsekv/store.h"

namespace sparsekv {

struct TransferOptions {
  // Its `scratch` is where to make a private directory, by default the system's temporary one.
  FileOptions file;
  // Changes the spec that an import would otherwise use.
  std::function<StatusOr<VariableSpec>(const VariableSpec&)> adjust = nullptr;
  // `share` goes from 0 to 1, or stays 0.
  std::function<void(uint64_t rows, double share)> progress = [](uint64_t, double) {};
};

struct Transfer {
  uint64_t rows = 0;
  VariableSpec spec;
  std::vector<std::string> left_out;  // The file's columns that the spec has no room for.
};

// Both replace the variable's rows with the file's, or change nothing. A variable that exists
// keeps its spec.
StatusOr<Transfer> ImportToSave(const std::string& save, const std::string& name,
                                const std::string& path, const TransferOptions& options);
StatusOr<Transfer> Import(Store& store, const std::string& name, const std::string& path,
                          const TransferOptions& options);

StatusOr<Transfer> Export(Store& store, const std::string& name, const std::string& path,
                          const TransferOptions& options);

// Straight from a save's files, which needs no copy. Does nothing unless the variable is sparse and
// has one layer.
StatusOr<std::optional<Transfer>> ExportFromParts(const std::string& save, const std::string& name,
                                                  const std::string& path,
                                                  const TransferOptions& options);

}  // namespace sparsekv
