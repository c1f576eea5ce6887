// The subcommands that look into a store or maintain it: inspect, get, dump, load, diff, save,
// verify and shrink. Their STORE is a save, a stopped store's data directory, or live servers.
#pragma once

#include "formats/tables/table_file.h"
#include "tools/common/action.h"
#include "tools/common/open_store.h"
#include "tools/common/table_options.h"

namespace sparsekv {

// If `watch_seconds` is above 0, repeats the report at that interval, and returns only on an error.
Status Inspect(const StoreArgument& store, bool json, double watch_seconds);
Status SaveStore(const StoreArgument& store, const std::string& directory,
                 const SaveOptions& options);
Status VerifyDirectory(const std::string& directory);

// The arguments of dump and load.
struct FileArguments {
  StoreArgument store;
  std::string variable;
  std::string path;
  FileOptions file;
  TableOptions table;  // Only load uses it.
};
Status Dump(const FileArguments& arguments);
Status Load(const FileArguments& arguments);

struct GetArguments {
  StoreArgument store;
  std::string variable;
  std::vector<std::string> keys;
  KeyKind key_kind = KeyKind::kId;
  std::vector<std::string> columns{std::string(kWeights)};
};
Status Get(const GetArguments& arguments);

struct DiffArguments {
  StoreArgument first;
  std::string second;  // A location. It is opened with the other settings of `first`.
  std::string variable;
  std::optional<double> tolerance;
  bool weights_only = false;
};
// Prints how the two stores differ, and returns an error if they do.
Status Diff(const DiffArguments& arguments);

struct ShrinkArguments {
  StoreArgument store;
  std::vector<std::string> variables;
  ShrinkOptions options;
};
Status ShrinkStore(const ShrinkArguments& arguments);

// `literal_words` are those after the "--" of a get.
void AddOfflineCommands(CLI::App& app, Action& action,
                        const std::vector<std::string>& literal_words);

}  // namespace sparsekv
