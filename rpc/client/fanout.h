// Runs many RPCs at once on the calling thread, with retries and a deadline.
#pragma once

#include <chrono>
#include <functional>

#include "rpc/client/connection.h"

namespace sparsekv {

class StreamPool;

struct Call {
  Connection* server = nullptr;
  std::string_view method;
  // Builds each message when it is due, and again for each retry.
  std::function<grpc::ByteBuffer(size_t index, bool retry)> message;
  std::function<Status(const grpc::ByteBuffer&)> take_reply;
  size_t messages = 1;  // More than one makes it a stream.
  // `take_reply` may set it. The other calls are then given up, and their errors ignored.
  bool ends_all = false;

  // Set by RunCalls: the server may have carried out the call, even if the call failed.
  bool may_have_run = false;
  // Set by RunCalls: the server itself returned the error, and a retry would not help.
  bool refused = false;
};

// What calls do when their server says that it is recovering.
enum class IfRecovering : uint8_t {
  kWait,  // Keep retrying. The timeout restarts whenever the recovery makes progress.
  kFail,  // Fail at once. This is for calls that must be brief, such as heartbeats.
};

// Returns once no call is in flight, with the first failure and its server's name. Calls to one
// server start in order, a few at a time. After a failure no more start.
Status RunCalls(std::span<Call> calls, std::chrono::milliseconds timeout,
                IfRecovering if_recovering = IfRecovering::kWait);
// The same, but reads and writes go on the pool's streams where they can.
Status RunCalls(std::span<Call> calls, std::chrono::milliseconds timeout, StreamPool& pool);

}  // namespace sparsekv
