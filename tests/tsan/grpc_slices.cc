// Shows ThreadSanitizer the synchronization in a gRPC slice's reference count: whoever drops the
// last reference frees the bytes, after every other holder is done. It matters because calls on one
// connection share the slices that the connection reads into.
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
  // An inline slice has the refcount pointer 0, and a static slice 1. Neither is counted.
  if (reinterpret_cast<uintptr_t>(s.refcount) > 1) {
    __tsan_release(s.refcount);
    __tsan_acquire(s.refcount);
  }
  original(s);
}

// gRPC's own threads drop references without calling grpc_slice_unref, so wrap the destructor too.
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
