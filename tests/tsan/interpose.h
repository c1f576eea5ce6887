// Helps to wrap functions of uninstrumented libraries, so that ThreadSanitizer sees how they
// synchronize threads.
#pragma once

#include <dlfcn.h>

// NOLINTBEGIN(readability-identifier-naming): clang-tidy lacks the sanitizer's header.
// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizer names these.
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier)
// NOLINTEND(readability-identifier-naming)

template <typename Function>
Function* Original(const char* mangled_name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, mangled_name));
}
