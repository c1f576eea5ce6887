#include "tools/common/open_store.h"

#include "base/s3/url.h"
#include "base/sizes.h"
#include "engine/engine.h"
#include "engine/state/recovery_point.h"
#include "engine/state/stopped_store.h"
#include "sparsekv/sparsekv.h"
#include "tools/common/progress_bar.h"

namespace sparsekv {
namespace {

constexpr uint64_t kDefaultCommandBytes = 512 * kMiB;
// Memory that the store's budget does not cover: the program, and parts and batches in transit.
constexpr uint64_t kBytesBesideStore = 96 * kMiB;

ProgressCallback DrawOn(ProgressBar& bar) {
  return [&bar](uint64_t rows) {
    bar.Update(rows, rows);
    return true;
  };
}

bool Has(const std::string& directory, std::string_view file) {
  return !directory.empty() && Files().Exists(Path(directory) / file).value_or(false);
}

Status CheckMissing(const std::string& location, IfMissing if_missing) {
  if (location.find(':') != std::string::npos) {
    return InvalidArgument(
        "{} is no store's directory; write servers as grpc://host:port,host:port", location);
  }
  return if_missing == IfMissing::kFail
             ? IoError("{} is neither a save nor a data directory", location)
             : OkStatus();
}

}  // namespace

bool StoreArgument::IsDataDirectory() const {
  return !remote() && !location.empty() && sparsekv::IsDataDirectory(Files(), location);
}

bool StoreArgument::IsFolderOfServers() const {
  return !remote() && !location.empty() && sparsekv::IsFolderOfServers(Files(), location);
}

bool StoreArgument::IsSave() const {
  return S3Url::Matches(location) ||
         (!remote() && Has(location, kManifestFile) && !Has(location, kRecoveryFile));
}

std::string DefaultToken() {
  const char* token = std::getenv("SPARSEKV_TOKEN");
  return token != nullptr ? token : "";
}

Client::Options ClientOptions(const StoreArgument& argument) {
  Client::Options options = argument.client;
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(argument.timeout_seconds));
  options.token = DefaultToken();
  return options;
}

StatusOr<std::unique_ptr<Store>> OpenStore(const StoreArgument& argument, IfMissing if_missing) {
  const std::string& location = argument.location;
  if (argument.remote()) {
    const Client::Options options = ClientOptions(argument);
    return Client::Connect(location, options);
  }
  if (argument.IsSave()) {
    ASSIGN_OR_RETURN(std::unique_ptr<Store> store,
                     LargeScaleKV::Open({.memory_bytes = argument.memory_bytes}));
    RETURN_IF_ERROR(LoadWithProgress(*store, location));
    return store;
  }
  if (argument.IsFolderOfServers()) {
    return InvalidArgument(
        "{} has the directories of stopped servers; to change their store, start them and give "
        "grpc://host:port,host:port",
        location);
  }
  if (!Has(location, kRecoveryFile)) RETURN_IF_ERROR(CheckMissing(location, if_missing));
  return LargeScaleKV::Open({.dir = location, .memory_bytes = argument.memory_bytes});
}

uint64_t StoreBudget(const StoreArgument& argument) {
  const uint64_t total = argument.memory_bytes != 0 ? argument.memory_bytes : kDefaultCommandBytes;
  return std::max((total - std::min(total, kBytesBesideStore)) / 4 * 3 / argument.stores,
                  LargeScaleKV::kMinMemoryBytes);
}

StatusOr<std::unique_ptr<Store>> OpenToRead(const StoreArgument& argument,
                                            const std::string& variable,
                                            std::pair<uint32_t, uint32_t> share) {
  if (argument.remote()) return OpenStore(argument, IfMissing::kFail);
  if (!argument.IsSave() && !argument.IsDataDirectory() && !argument.IsFolderOfServers())
    return CheckMissing(argument.location, IfMissing::kFail);
  ProgressBar bar("reading", "rows", 0);
  ASSIGN_OR_RETURN(auto store, Engine::Open({.dir = argument.scratch,
                                             .memory_bytes = StoreBudget(argument),
                                             .server_index = share.first,
                                             .server_count = share.second,
                                             .source = {{.path = argument.location,
                                                         .variable = variable,
                                                         .progress = DrawOn(bar),
                                                         .partial = argument.partial}}},
                                            {}));
  if (const auto& opened = store->options(); !argument.IsSave() && opened.server_count > 1) {
    fmt::print(stderr, "{} has only the rows of server {} of {}\n", argument.location,
               opened.server_index, opened.server_count);
  }
  return store;
}

StatusOr<SaveResult> SaveWithProgress(Store& store, const std::string& directory,
                                      SaveOptions options) {
  StatusOr<SaveResult> result;
  {
    ProgressBar bar("saving", "rows", 0);
    options.progress = DrawOn(bar);
    result = store.SaveAll(directory, options);
  }
  RETURN_IF_ERROR(result.status());
  for (const std::string& fallback : result->fallbacks) fmt::print(stderr, "{}\n", fallback);
  return result;
}

Status LoadWithProgress(Store& store, const std::string& directory) {
  ProgressBar bar("loading", "rows", 0);
  return store.LoadAll(directory, {.progress = DrawOn(bar)}).status();
}

Status ResizeWithProgress(Client& client, Client::ResizeOptions options) {
  ASSIGN_OR_RETURN(const StoreStats stats, client.Stats());
  uint64_t total = 0;
  for (const VariableStats& variable : stats.variables)
    total += variable.rows + variable.waiting_keys;
  ProgressBar bar("resizing", "rows", total);
  // Rows that change meanwhile are sent again, so the count may pass the total.
  options.progress = [&](uint64_t rows) {
    bar.Update(std::min(rows, total), rows);
    return true;
  };
  return client.Resize(options);
}

}  // namespace sparsekv
