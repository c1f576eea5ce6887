// Linked into ThreadSanitizer builds. It shows the sanitizer the order that gRPC's locks give,
// which it cannot see inside Debian's Abseil.
#include <absl/synchronization/mutex.h>
#include <dlfcn.h>

// NOLINTBEGIN(readability-identifier-naming): clang-tidy lacks the sanitizer's header.
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(readability-identifier-naming)

namespace {

template <typename Function>
Function* Original(const char* mangled_name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, mangled_name));
}

}  // namespace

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
