// Shows ThreadSanitizer the locks that gRPC takes, which are in Debian's uninstrumented Abseil.
#include <absl/synchronization/mutex.h>

#include "tests/tsan/interpose.h"

[[gnu::visibility("default")]] void absl::Mutex::Lock() {
  static auto* const original = Original<void(Mutex*)>("_ZN4absl7debian35Mutex4LockEv");
  original(this);
  __tsan_acquire(this);
}

[[gnu::visibility("default")]] void absl::Mutex::Unlock() {
  static auto* const original = Original<void(Mutex*)>("_ZN4absl7debian35Mutex6UnlockEv");
  __tsan_release(this);
  original(this);
}

[[gnu::visibility("default")]] void absl::CondVar::Wait(Mutex* mutex) {
  static auto* const original =
      Original<void(CondVar*, Mutex*)>("_ZN4absl7debian37CondVar4WaitEPNS0_5MutexE");
  __tsan_release(mutex);
  original(this, mutex);
  __tsan_acquire(mutex);
}
