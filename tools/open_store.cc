#include "tools/open_store.h"

#include "engine/recovery_point.h"
#include "rpc/security.h"
#include "sparsekv/sparsekv.h"
#include "tools/progress_bar.h"

namespace sparsekv {
namespace {

ProgressCallback Drawing(ProgressBar& bar) {
  return [&bar](uint64_t rows) {
    bar.Update(rows, rows);
    return true;
  };
}

bool Has(const std::string& directory, std::string_view file) {
  return !directory.empty() && Files().Exists(Path(directory) / file).value_or(false);
}

}  // namespace

bool StoreArgument::IsSave() const {
  return !remote() && Has(location, kManifestFile) && !Has(location, kRecoveryFile);
}

StatusOr<std::string> FindToken(const std::string& token_file) {
  if (!token_file.empty()) return ReadTokenFile(token_file);
  const char* token = std::getenv("SPARSEKV_TOKEN");
  return token != nullptr ? token : "";
}

StatusOr<std::unique_ptr<Store>> OpenStore(const StoreArgument& argument, IfMissing if_missing) {
  const std::string& location = argument.location;
  if (argument.remote()) {
    Client::Options options = argument.client;
    options.timeout = std::chrono::ceil<std::chrono::milliseconds>(
        std::chrono::duration<double>(argument.timeout_seconds));
    ASSIGN_OR_RETURN(options.token, FindToken(argument.token_file));
    return Client::Connect(location, options);
  }
  if (argument.IsSave()) {
    ASSIGN_OR_RETURN(std::unique_ptr<Store> store,
                     LargeScaleKV::Open({.memory_bytes = argument.memory_bytes}));
    RETURN_IF_ERROR(LoadWithProgress(*store, location));
    return store;
  }
  if (!Has(location, kRecoveryFile) && location.find(':') != std::string::npos) {
    return InvalidArgument(
        "{} is no store's directory; write servers as grpc://host:port,host:port", location);
  }
  if (!Has(location, kRecoveryFile) && if_missing == IfMissing::kFail)
    return IoError("{} is neither a save nor a data directory", location);
  return LargeScaleKV::Open({.dir = location, .memory_bytes = argument.memory_bytes});
}

StatusOr<SaveResult> SaveWithProgress(Store& store, const std::string& directory,
                                      SaveOptions options) {
  StatusOr<SaveResult> result;
  {
    ProgressBar bar("saving", "rows", 0);
    options.progress = Drawing(bar);
    result = store.SaveAll(directory, options);
  }
  RETURN_IF_ERROR(result.status());
  for (const std::string& fallback : result->fallbacks) fmt::print(stderr, "{}\n", fallback);
  return result;
}

Status LoadWithProgress(Store& store, const std::string& directory) {
  ProgressBar bar("loading", "rows", 0);
  return store.LoadAll(directory, {.progress = Drawing(bar)}).status();
}

}  // namespace sparsekv
