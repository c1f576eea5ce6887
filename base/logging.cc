#include "base/logging.h"

#include <cstdio>
#include <mutex>

namespace sparsekv {
namespace {

struct Destination {
  std::mutex mutex;
  LogCallback callback;  // Guarded by mutex, also while it runs.
};

// Never destroyed, since a store's threads may log while the process exits.
Destination& TheDestination() {
  static auto* const destination = new Destination;
  return *destination;
}

}  // namespace

void SetLogCallback(LogCallback callback) {
  Destination& destination = TheDestination();
  const std::lock_guard lock(destination.mutex);
  destination.callback.swap(callback);
}

void LogMessage(LogLevel level, std::string_view message) {
  Destination& destination = TheDestination();
  const std::lock_guard lock(destination.mutex);
  if (destination.callback) return destination.callback(level, message);
  if (level != LogLevel::kInfo)
    std::fprintf(stderr, "sparsekv: %.*s\n", static_cast<int>(message.size()), message.data());
}

}  // namespace sparsekv
