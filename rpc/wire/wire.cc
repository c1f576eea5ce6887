#include "rpc/wire/wire.h"

#include <absl/synchronization/mutex.h>

#include <algorithm>

#include "sparsekv/operations.h"

namespace sparsekv {
namespace {

// These C++ enums are cast to and from the protocol's, so their numbers must agree.
static_assert(static_cast<int>(WriteKind::kInsert) == v1::WriteRequest::INSERT &&
              static_cast<int>(DType::kBFloat16) == v1::BFLOAT16);

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

constexpr uint64_t TagOf(int field) {
  return field << 3 | static_cast<int>(WireType::kLengthDelimited);
}
constexpr uint64_t kKeysTag = TagOf(v1::WriteRequest::kKeysFieldNumber);
constexpr uint64_t kValuesTag = TagOf(v1::WriteRequest::kValuesFieldNumber);

void AppendVarint(uint64_t value, std::string& out) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

bool ReadVarint(Chain& chain, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && chain.size() > 0; shift += 7) {
    uint8_t byte = 0;
    chain.Read(&byte, 1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

// Consumes one protobuf field from `chain`. `keys` and `values` go to `payload`, and any other
// field is appended to `others`. Returns false if the field is malformed.
bool SplitField(Chain& chain, Payload& payload, std::string& others) {
  uint64_t tag = 0;
  if (!ReadVarint(chain, tag)) return false;
  const auto type = static_cast<WireType>(tag & 7);
  const bool has_varint = type == WireType::kVarint || type == WireType::kLengthDelimited;
  uint64_t varint = 0;
  if (has_varint ? !ReadVarint(chain, varint)
                 : type != WireType::kFixed64 && type != WireType::kFixed32)
    return false;
  const uint64_t bytes = type == WireType::kLengthDelimited ? varint
                         : type == WireType::kFixed64       ? 8
                         : type == WireType::kFixed32       ? 4
                                                            : 0;
  if (bytes > chain.size()) return false;
  if (tag == kKeysTag || tag == kValuesTag) {
    (tag == kKeysTag ? payload.keys : payload.values) = chain.Take(bytes);
    return true;
  }
  AppendVarint(tag, others);
  if (has_varint) AppendVarint(varint, others);
  others.resize(others.size() + bytes);
  chain.Read(others.data() + others.size() - bytes, bytes);
  return true;
}

}  // namespace

void DisableDeadlockDetection() {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

void Chain::Append(Bytes run) {
  runs_.push_back(run);
  size_ += run.size();
}

Bytes Chain::NextRun(size_t at_most) {
  while (front_.empty()) front_ = runs_[next_run_++];
  const Bytes run = front_.first(std::min(at_most, front_.size()));
  front_ = front_.subspan(run.size());
  size_ -= run.size();
  return run;
}

void Chain::ReadAcrossRuns(std::byte* out, size_t count) {
  while (count > 0) {
    const Bytes run = NextRun(count);
    out = std::copy(run.begin(), run.end(), out);
    count -= run.size();
  }
}

Chain Chain::Take(size_t count) {
  Chain taken;
  while (taken.size() < count) taken.Append(NextRun(count - taken.size()));
  return taken;
}

StatusOr<Payload> Unpack(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message,
                         size_t limit_bytes) {
  Payload payload;
  bool well_formed = buffer.Dump(&payload.slices).ok();
  Chain chain;
  for (const grpc::Slice& slice : payload.slices)
    chain.Append(std::as_bytes(std::span(slice.begin(), slice.size())));
  std::string others;
  while (well_formed && chain.size() > 0) {
    well_formed = SplitField(chain, payload, others);
    if (others.size() > limit_bytes)
      return InvalidArgument("the message has more than {} bytes beside its keys and values",
                             limit_bytes);
  }
  if (well_formed && message.ParseFromString(others)) return payload;
  return InvalidArgument("the message is not a {}", message.GetTypeName());
}

// We allocate the memory ourselves. gRPC would keep short data inside the slice object, where it is
// unaligned and moves whenever the slice is copied.
Outgoing::Outgoing(size_t bytes, std::shared_ptr<void> kept) {
  using Memory = std::pair<Buffer<std::byte>, std::shared_ptr<void>>;
  auto* memory = new Memory(Buffer<std::byte>(bytes), std::move(kept));
  bytes_ = memory->first.span();
  slice_ = {bytes_.data(), bytes, [](void* owned) { delete static_cast<Memory*>(owned); }, memory};
}

grpc::ByteBuffer Pack(const google::protobuf::MessageLite& message, const Outgoing& keys,
                      const Outgoing& values) {
  std::vector<grpc::Slice> slices;
  std::string pending = message.SerializeAsString();
  for (const auto& [tag, field] : {std::pair(kKeysTag, &keys), std::pair(kValuesTag, &values)}) {
    if (field->bytes().empty()) continue;
    AppendVarint(tag, pending);
    AppendVarint(field->bytes().size(), pending);
    slices.emplace_back(std::exchange(pending, {}));
    slices.push_back(field->slice());
  }
  if (slices.empty()) slices.emplace_back(pending);
  return {slices.data(), slices.size()};
}

grpc::ByteBuffer PackAround(const google::protobuf::MessageLite& message,
                            std::vector<grpc::Slice> values) {
  size_t bytes = 0;
  for (const grpc::Slice& slice : values) bytes += slice.size();
  std::string head = message.SerializeAsString();
  AppendVarint(kValuesTag, head);
  AppendVarint(bytes, head);
  values.emplace(values.begin(), head);
  return {values.data(), values.size()};
}

void ToProto(Receipt receipt, v1::Receipt& out) {
  out.set_run(receipt.run);
  out.set_position(receipt.position);
}

Receipt FromProto(const v1::Receipt& receipt) { return {receipt.run(), receipt.position()}; }

void ToProto(const JobMessage& message, v1::JobMessage& out) {
  out.set_json(message.json);
  out.set_path(message.path);
  if (message.attachment) out.set_attachment(*message.attachment);
  if (message.receipt) ToProto(*message.receipt, *out.mutable_receipt());
}

JobMessage FromProto(const v1::JobMessage& message) {
  JobMessage out{message.json(), message.path()};
  if (message.has_attachment()) out.attachment = message.attachment();
  if (message.has_receipt()) out.receipt = FromProto(message.receipt());
  return out;
}

}  // namespace sparsekv
