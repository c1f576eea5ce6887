// Helps to wrap functions of uninstrumented libraries, so that ThreadSanitizer sees how they
// synchronize threads.
#pragma once

#include <dlfcn.h>

// Declared here because clang-tidy lacks the sanitizer's header.
// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier)
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

template <typename Function>
Function* Original(const char* mangled_name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, mangled_name));
}
