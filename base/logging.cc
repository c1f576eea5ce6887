#include "base/logging.h"

#include <pthread.h>

#include <cstdio>
#include <memory>
#include "base/mutex.h"

namespace sparsekv {
namespace {

struct Destination {
  Mutex mutex;
  LogCallback callback;  // Guarded by mutex, also while it runs.
};

// Never destroyed, since a store's threads may log while the process exits.
Destination& TheDestination() {
  static Destination* const destination = [] {
    // A forked child lacks the thread that may have held the mutex, so it starts with a new one.
    pthread_atfork(nullptr, nullptr, [] { std::construct_at(&TheDestination().mutex); });
    return new Destination;
  }();
  return *destination;
}

}  // namespace

void SetLogCallback(LogCallback callback) {
  Destination& destination = TheDestination();
  const MutexLock lock(destination.mutex);
  destination.callback.swap(callback);
}

void LogMessage(LogLevel level, std::string_view message) {
  Destination& destination = TheDestination();
  const MutexLock lock(destination.mutex);
  if (destination.callback) return destination.callback(level, message);
  if (level != LogLevel::kInfo)
    std::fprintf(stderr, "sparsekv: %.*s\n", static_cast<int>(message.size()), message.data());
}

}  // namespace sparsekv
