// Puts a method's message into a frame of the Exchange stream, and takes it out again.
#pragma once

#include "rpc/wire/wire.h"

namespace sparsekv {

// `shared` is the stream's shared memory, or empty. A large message goes there if it fits. If the
// message's last field was built there already, it stays.
grpc::ByteBuffer PackFrame(v1::Frame& frame, const grpc::ByteBuffer& message, MutableBytes shared);

struct Unframed {
  v1::Frame frame;
  Payload owner;
  // Points into `owner` and into the shared memory.
  grpc::ByteBuffer message;
};

Status UnpackFrame(const grpc::ByteBuffer& buffer, Bytes shared, Unframed& out);

}  // namespace sparsekv
