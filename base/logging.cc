#include "base/logging.h"

#include <pthread.h>

#include <cstdio>
#include <memory>

#include "base/mutex.h"

namespace sparsekv {
namespace {

struct Destination {
  Mutex mutex;
  LogCallback callback ABSL_GUARDED_BY(mutex);  // Called with the mutex held.
};

// Never destroyed, since a store's threads may log while the process exits.
Destination& TheDestination() {
  static Destination* const destination = [] {
    // Another thread may hold the mutex during a fork, and would never unlock it in the child. So
    // the child gets a new mutex.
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
