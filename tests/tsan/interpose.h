// For ThreadSanitizer builds, which wrap library functions to show it an order that it cannot see.
#pragma once

#include <dlfcn.h>

// NOLINTBEGIN(readability-identifier-naming): clang-tidy lacks the sanitizer's header.
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(readability-identifier-naming)

template <typename Function>
Function* Original(const char* mangled_name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, mangled_name));
}
