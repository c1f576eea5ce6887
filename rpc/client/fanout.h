// Runs many RPCs at once on the calling thread, with retries and a deadline.
#pragma once

#include <chrono>
#include <functional>

#include "rpc/client/connection.h"

namespace sparsekv {

struct Call {
  Connection* server = nullptr;
  std::string_view method;
  // Builds each message when it is due, and again for each retry.
  std::function<grpc::ByteBuffer(size_t index, bool retry)> message;
  std::function<Status(const grpc::ByteBuffer&)> take_reply;
  size_t messages = 1;  // More than one makes it a stream.

  // Set by RunCalls: the server may have done it, whatever the outcome.
  bool may_have_run = false;
  // Set by RunCalls: the failure is the server's own answer, and final.
  bool refused = false;
};

// What calls do when their server says that it is recovering.
enum class IfRecovering : uint8_t {
  kWait,  // The timeout counts from the recovery's last advance.
  kFail,  // For calls that must be brief, such as heartbeats.
};

// Returns the first failure, with its server's name, once nothing is in flight. Calls to one server
// start in order, a few at a time; after a failure no more start.
Status RunCalls(std::span<Call> calls, std::chrono::milliseconds timeout,
                IfRecovering if_recovering = IfRecovering::kWait);

}  // namespace sparsekv
