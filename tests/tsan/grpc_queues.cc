// Shows ThreadSanitizer the synchronization in a gRPC completion queue: a tag comes off the queue
// only after its batch was started. It matters where one thread answers a call, and another polls.
#include <grpc/grpc.h>

#include "tests/tsan/interpose.h"

[[gnu::visibility("default")]] grpc_call_error grpc_call_start_batch(grpc_call* call,
                                                                     const grpc_op* ops,
                                                                     size_t nops, void* tag,
                                                                     void* reserved) {
  static auto* const original = Original<decltype(grpc_call_start_batch)>("grpc_call_start_batch");
  if (tag != nullptr) __tsan_release(tag);
  return original(call, ops, nops, tag, reserved);
}

[[gnu::visibility("default")]] grpc_event grpc_completion_queue_next(grpc_completion_queue* cq,
                                                                     gpr_timespec deadline,
                                                                     void* reserved) {
  static auto* const original =
      Original<decltype(grpc_completion_queue_next)>("grpc_completion_queue_next");
  const grpc_event event = original(cq, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE && event.tag != nullptr) __tsan_acquire(event.tag);
  return event;
}
