#include "rpc/wire/local_channel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>

namespace sparsekv {
namespace {

// If either process could shrink the memory, the other would crash when it touched the end.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
// The most messages that Take reads. Strangers may have sent some before the server's.
constexpr int kMaxMessages = 16;

int NewSocket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }

// The prefix keeps a client from making the server write to another program's socket.
struct Address {
  explicit Address(uint64_t name) {
    const std::string text = "sparsekv-" + Hex(name);
    // A leading zero byte makes the name abstract.
    text.copy(&value.sun_path[1], text.size());
    size = offsetof(sockaddr_un, sun_path) + 1 + text.size();
  }

  sockaddr_un value{.sun_family = AF_UNIX};
  socklen_t size;
};

// The memory's, and the socket's.
using Descriptors = std::array<int, 2>;

// A secret, and room for exactly two descriptors.
struct Handover {
  Handover() = default;
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;

  uint64_t secret = 0;
  iovec data{&secret, sizeof secret};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(Descriptors))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(Descriptors))};
};

}  // namespace

std::unique_ptr<LocalChannel> LocalChannel::SendTo(uint64_t receiver_name, uint64_t secret) {
  const Descriptor sender(NewSocket);
  const Address address(receiver_name);
  if (connect(sender.get(), reinterpret_cast<const sockaddr*>(&address.value), address.size) != 0)
    return nullptr;
  std::array pair{-1, -1};
  const Descriptor theirs([&] {
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data());
    return pair[0];
  });
  auto channel = std::make_unique<LocalChannel>(pair[1]);
  const Descriptor file([] { return memfd_create("sparsekv", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (ftruncate(file.get(), kSharedBytes) != 0 || fcntl(file.get(), F_ADD_SEALS, kSeals) != 0 ||
      !channel->Map(file.get()))
    return nullptr;

  Handover message;
  message.secret = secret;
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(Descriptors));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  StoreUnaligned(CMSG_DATA(rights), Descriptors{file.get(), theirs.get()});
  return sendmsg(sender.get(), &message.header, MSG_NOSIGNAL) > 0 ? std::move(channel) : nullptr;
}

LocalChannel::~LocalChannel() {
  if (!memory_.empty()) munmap(memory_.data(), memory_.size());
}

bool LocalChannel::Map(int descriptor) {
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct stat status{};
  if (socket() < 0 || seals < 0 || (seals & kSeals) != kSeals || fstat(descriptor, &status) != 0 ||
      status.st_size != kSharedBytes)
    return false;
  void* start = mmap(nullptr, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) return false;
  // A forked child, such as a DataLoader's worker, must neither see the memory nor keep it alive.
  madvise(start, kSharedBytes, MADV_DONTFORK);
  memory_ = {static_cast<std::byte*>(start), kSharedBytes};
  return true;
}

bool LocalChannel::Send(const grpc::ByteBuffer& frame) const {
  grpc::Slice whole;
  return frame.Length() <= kMaxLocalFrameBytes && frame.DumpToSingleSlice(&whole).ok() &&
         send(socket(), whole.begin(), whole.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

bool LocalChannel::Receive(grpc::ByteBuffer& frame) {
  const ssize_t bytes =
      recv(socket(), received_.data(), received_.size(), MSG_DONTWAIT | MSG_TRUNC);
  if (bytes <= 0 || static_cast<size_t>(bytes) > received_.size()) return false;
  const grpc::Slice slice(received_.data(), bytes, grpc::Slice::STATIC_SLICE);
  frame = grpc::ByteBuffer(&slice, 1);
  return true;
}

void LocalChannel::HangUp() const { shutdown(socket(), SHUT_RDWR); }

ChannelReceiver::ChannelReceiver() : socket_(NewSocket) {
  const Address address(name_);
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address.value), address.size) != 0)
    name_ = 0;
}

std::unique_ptr<LocalChannel> ChannelReceiver::Take() const {
  for (int i = 0; i < kMaxMessages; ++i) {
    Handover message;
    Descriptors given{-1, -1};
    ssize_t received = 0;
    const Descriptor file([&] {
      received = recvmsg(socket_.get(), &message.header, MSG_CMSG_CLOEXEC);
      const cmsghdr* const rights = received < 0 ? nullptr : CMSG_FIRSTHDR(&message.header);
      if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS)
        std::memcpy(given.data(), CMSG_DATA(rights),
                    std::min(sizeof given, rights->cmsg_len - CMSG_LEN(0)));
      return given[0];
    });
    auto channel = std::make_unique<LocalChannel>(given[1]);
    if (received < 0) break;
    if (message.secret == secret_) return channel->Map(file.get()) ? std::move(channel) : nullptr;
  }
  return nullptr;
}

}  // namespace sparsekv
