// Packs and unpacks the protocol's messages. The large `keys` and `values` fields bypass protobuf,
// which would copy each once more on either side.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <vector>

#include "base/bytes.h"
#include "base/status.h"
#include "engine/job/jobs.h"
#include "sparsekv/spec.h"
#include "sparsekv/v1/sparsekv.pb.h"

namespace sparsekv {

inline constexpr uint32_t kProtocolVersion = 3;
inline constexpr std::string_view kMethodPrefix = "/sparsekv.v1.ParameterServer/";
// A server attaches this trailer to the errors that it returns itself, so that a client can tell
// them from network errors.
inline constexpr const char* kOwnErrorTrailer = "sparsekv-error";
// Leaves room for names and sections beside the largest request.
inline constexpr int kMaxMessageBytes = 1600 << 20;
// A client pings this often during a call, and drops a connection whose ping has no answer in time.
inline constexpr int kKeepaliveMs = 3'000;
inline constexpr int kKeepaliveTimeoutMs = 6'000;
inline constexpr int kMaxFrameBytes = 4 << 20;

// The size of `bytes` of float32 values once they are converted to `dtype`.
constexpr size_t WireBytes(size_t bytes, DType dtype) {
  return dtype == DType::kFloat32 ? bytes : bytes / 2;
}

// Debian's build of Abseil tracks the order of every lock that gRPC takes, and aborts the process
// on what it thinks is a cycle. This turns that off.
void DisableDeadlockDetection();

// Reads several separate byte ranges ("runs") as one stream. It does not own the bytes.
class Chain {
 public:
  size_t size() const { return size_; }
  void Append(Bytes run);

  // Both consume `count` bytes, which must be at most size(). Read copies them, and Take does not.
  void Read(void* out, size_t count) {
    if (count < front_.size()) [[likely]] {
      std::memcpy(out, front_.data(), count);
      front_ = front_.subspan(count);
      size_ -= count;
    } else {
      ReadAcrossRuns(static_cast<std::byte*>(out), count);
    }
  }
  Chain Take(size_t count);
  // Consumes as many bytes as lie together, up to `at_most`. The chain must not be empty.
  Bytes NextRun(size_t at_most);

 private:
  void ReadAcrossRuns(std::byte* out, size_t count);

  Bytes front_;
  std::vector<Bytes> runs_;
  size_t next_run_ = 0;
  size_t size_ = 0;
};

// The `keys` and `values` fields of a message that has arrived.
struct Payload {
  std::vector<grpc::Slice> slices;  // They own the bytes that the chains point to.
  Chain keys;
  Chain values;
};

// Returns the `keys` and `values` without copying them, and parses the other fields into `message`.
// It fails if those others take more than `limit_bytes`.
StatusOr<Payload> Unpack(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message,
                         size_t limit_bytes = kMaxMessageBytes);

// Memory for a message's `keys` or `values`, to be filled and then sent without a copy.
class Outgoing {
 public:
  Outgoing() = default;
  // `kept` is released when the memory is freed, which may be after gRPC has sent it.
  explicit Outgoing(size_t bytes, std::shared_ptr<void> kept = nullptr);
  // Uses memory that outlives the message.
  explicit Outgoing(MutableBytes borrowed)
      : bytes_(borrowed), slice_(borrowed.data(), borrowed.size(), grpc::Slice::STATIC_SLICE) {}

  MutableBytes bytes() const { return bytes_; }
  const grpc::Slice& slice() const { return slice_; }

 private:
  MutableBytes bytes_;
  grpc::Slice slice_;
};

grpc::ByteBuffer Pack(const google::protobuf::MessageLite& message, const Outgoing& keys = {},
                      const Outgoing& values = {});
// Like Pack, for `values` that lie in several slices.
grpc::ByteBuffer PackAround(const google::protobuf::MessageLite& message,
                            std::vector<grpc::Slice> values);

void ToProto(Receipt receipt, v1::Receipt& out);
Receipt FromProto(const v1::Receipt& receipt);
void ToProto(const JobMessage& message, v1::JobMessage& out);
JobMessage FromProto(const v1::JobMessage& message);

}  // namespace sparsekv
