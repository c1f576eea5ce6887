#include "rpc/wire/frames.h"

#include <algorithm>

namespace sparsekv {
namespace {

// A message of less than this costs no more in the stream itself.
constexpr size_t kLeastSharedBytes = 2 * kKiB;
// For a frame's own fields. The longest is an error's message.
constexpr size_t kMaxFrameFieldBytes = 64 * kKiB;

}  // namespace

grpc::ByteBuffer PackFrame(v1::Frame& frame, const grpc::ByteBuffer& message, MutableBytes shared) {
  std::vector<grpc::Slice> slices;
  std::ignore = message.Dump(&slices);
  auto* const start = reinterpret_cast<uint8_t*>(shared.data());
  if (start != nullptr && !slices.empty() && slices.back().begin() == start) {
    frame.set_shared_bytes(slices.back().size());
    slices.pop_back();
  } else if (message.Length() >= kLeastSharedBytes && message.Length() <= shared.size()) {
    frame.set_shared_bytes(message.Length());
    uint8_t* next = start;
    for (const grpc::Slice& slice : slices) next = std::copy(slice.begin(), slice.end(), next);
    slices.clear();
  }
  return PackAround(frame, std::move(slices));
}

Status UnpackFrame(const grpc::ByteBuffer& buffer, Bytes shared, Unframed& out) {
  ASSIGN_OR_RETURN(out.owner, Unpack(buffer, out.frame, kMaxFrameFieldBytes));
  if (out.frame.shared_bytes() > shared.size()) {
    return InvalidArgument("a frame names {} bytes of shared memory, and there are {}",
                           out.frame.shared_bytes(), shared.size());
  }
  std::vector<grpc::Slice> slices;
  const auto borrow = [&](Bytes run) {
    slices.emplace_back(run.data(), run.size(), grpc::Slice::STATIC_SLICE);
  };
  for (Chain& rest = out.owner.values; rest.size() != 0;) borrow(rest.NextRun(rest.size()));
  if (out.frame.shared_bytes() != 0) borrow(shared.first(out.frame.shared_bytes()));
  if (slices.empty()) slices.emplace_back();
  out.message = grpc::ByteBuffer(slices.data(), slices.size());
  return OkStatus();
}

}  // namespace sparsekv
