#include "base/descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <set>
#include <utility>

#include "base/mutex.h"

namespace sparsekv {
namespace {

struct Registry {
  Mutex mutex;  // Held across a fork, so that the child never sees the set half changed.
  std::set<int*> numbers ABSL_GUARDED_BY(mutex);
};

Registry& TheRegistry();

void CloseAllInChild() {
  Registry& registry = TheRegistry();
  registry.mutex.AssumeHeld();  // The handler that ran before the fork locked it.
  for (int* number : registry.numbers) {
    if (*number >= 0) close(std::exchange(*number, -1));
  }
  registry.mutex.unlock();
}

// Never destroyed, since a store may close while the process exits.
Registry& TheRegistry() {
  static Registry* const registry = [] {
    pthread_atfork([] { TheRegistry().mutex.lock(); }, [] { TheRegistry().mutex.unlock(); },
                   CloseAllInChild);
    return new Registry;
  }();
  return *registry;
}

}  // namespace

Descriptor::Descriptor(absl::FunctionRef<int()> open) {
  const MutexLock lock(TheRegistry().mutex);
  TheRegistry().numbers.insert(&number_);
  number_ = open();
}

Descriptor::~Descriptor() {
  const MutexLock lock(TheRegistry().mutex);
  TheRegistry().numbers.erase(&number_);
  if (number_ >= 0) close(number_);
}

}  // namespace sparsekv
