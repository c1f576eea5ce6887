// The order that a slice's reference count gives: whoever drops the last reference frees the bytes,
// after every other holder is done. Calls on one connection share the slices that it reads into.
#include <grpc/slice.h>

#include <cstdint>
#include <memory>

#include "tests/tsan/interpose.h"

namespace {

struct Owner {
  void (*destroy)(void*);
  void* user_data;
  grpc_slice_refcount* count = nullptr;
};

void DestroyOwner(void* address) {
  __tsan_acquire(address);
  const std::unique_ptr<Owner> owner(static_cast<Owner*>(address));
  __tsan_acquire(owner->count);
  owner->destroy(owner->user_data);
}

}  // namespace

[[gnu::visibility("default")]] void grpc_slice_unref(grpc_slice s) {
  static auto* const original = Original<void(grpc_slice)>("grpc_slice_unref");
  // Inline slices have 0 here, and static ones 1.
  if (reinterpret_cast<uintptr_t>(s.refcount) > 1) {
    __tsan_release(s.refcount);
    __tsan_acquire(s.refcount);
  }
  original(s);
}

// gRPC's own threads drop references without the function above.
[[gnu::visibility("default")]] grpc_slice grpc_slice_new_with_user_data(void* p, size_t len,
                                                                        void (*destroy)(void*),
                                                                        void* user_data) {
  static auto* const original =
      Original<decltype(grpc_slice_new_with_user_data)>("grpc_slice_new_with_user_data");
  auto* owner = new Owner{destroy, user_data};
  const grpc_slice slice = original(p, len, DestroyOwner, owner);
  owner->count = slice.refcount;
  __tsan_release(owner);
  return slice;
}
