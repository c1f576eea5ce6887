// Tests a server from the view of a client that was written from the .proto file alone.

#include "rpc/client/fanout.h"
#include "rpc/wire/security.h"
#include "table/partition.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

class Protocol : public testing::Test {
 protected:
  Protocol() {
    v1::CreateRequest create;
    create.set_variable("emb");
    create.set_spec(
        R"({"dim": 2, "optimizer": {"type": "sgd", "lr": 1}, "initializer": {"type": "constant"}})");
    Must(Send("Create", create.SerializeAsString()));
    while (PartitionOfHash(HashKey(own_key_)) >= kPartitions / 2) ++own_key_;
    while (PartitionOfHash(HashKey(foreign_key_)) < kPartitions / 2) ++foreign_key_;
  }

  // Sends and returns raw bytes, so that our own Pack and Unpack play no part on the client's side.
  StatusOr<std::string> Send(std::string_view method, const std::string& request) {
    std::string reply;
    const grpc::Slice slice(request);
    Call call{&connection_, method, [&](size_t, bool) { return grpc::ByteBuffer(&slice, 1); },
              [&](const grpc::ByteBuffer& buffer) {
                grpc::Slice whole;
                if (buffer.DumpToSingleSlice(&whole).ok()) reply.assign(whole.begin(), whole.end());
                return OkStatus();
              }};
    RETURN_IF_ERROR(RunCalls({&call, 1}, std::chrono::seconds(60)));
    return reply;
  }

  template <typename Request>
  static Request RequestFor(Key key) {
    Request request;
    auto& section = *request.add_sections();
    section.set_variable("emb");
    section.set_key_count(1);
    section.add_columns("weights");
    request.set_keys(std::string(AsText(BytesOf(key))));
    return request;
  }

  static v1::WriteRequest Push(Key key) {
    auto request = RequestFor<v1::WriteRequest>(key);
    request.set_values(AsRow(Floats{1, 2}));
    return request;
  }

  std::string PullOwnKey() {
    v1::ReadReply reply;
    EXPECT_TRUE(reply.ParseFromString(
        Must(Send("Read", RequestFor<v1::ReadRequest>(own_key_).SerializeAsString()))));
    return reply.values();
  }

  ServerProcess server_{{"--index", "0", "--count", "2"}};
  Connection connection_{server_.address(), Must(ClientSecrets::Of({}))};
  Key own_key_ = 0;
  Key foreign_key_ = 0;
};

TEST_F(Protocol, PlainMessagesWorkWithoutASession) {
  for (int i = 0; i < 2; ++i) Must(Send("Write", Push(own_key_).SerializeAsString()));
  EXPECT_EQ(PullOwnKey(), AsRow(Floats{-2, -4}));
}

TEST_F(Protocol, TheServerChecksEverythingAgain) {
  const auto expect_refused = [&](const std::function<void(v1::WriteRequest&)>& spoil,
                                  std::string_view phrase) {
    v1::WriteRequest request = Push(own_key_);
    spoil(request);
    EXPECT_THAT(Send("Write", request.SerializeAsString()).status().ToString(),
                testing::HasSubstr(phrase));
  };
  expect_refused([&](auto& request) { request = Push(foreign_key_); }, "this server owns 0 to 511");
  expect_refused([](auto& request) { request.set_values(AsRow(Floats{1})); },
                 "4 bytes of values, and describes 8");
  expect_refused([](auto& request) { request.set_values(AsRow(Floats{1, NAN})); }, "nan");
  expect_refused([](auto& request) { request.mutable_keys()->push_back('x'); }, "9 bytes of keys");
  expect_refused(
      [](auto& request) { request.mutable_sections(0)->set_key_count(UINT64_MAX / 8 + 2); },
      "past its limit");
  expect_refused([](auto& request) { request.mutable_sections(0)->set_dim(3); },
                 "its dim is 2, not 3");
  expect_refused(
      [](auto& request) {
        request.mutable_sections(0)->set_kind(static_cast<v1::WriteRequest::Kind>(256));
      },
      "unknown kind");
  expect_refused([](auto& request) { request.mutable_session()->set_server_count(3); },
                 "server 0 of 2, not 0 of 3");

  auto huge = RequestFor<v1::ReadRequest>(own_key_);
  huge.mutable_sections(0)->set_key_count(200'000'000);
  EXPECT_ERROR(Send("Read", huge.SerializeAsString()), kInvalidArgument, "past its limit");
  EXPECT_EQ(PullOwnKey(), AsRow(Floats{0, 0}));
}

TEST_F(Protocol, GarbledMessagesNeverStopTheServer) {
  std::mt19937_64 random(Seed());
  const std::string sound = Push(own_key_).SerializeAsString();
  size_t refused = 0;
  for (size_t round = 0; round < Rounds(100, 3000); ++round) {
    std::string garbled = sound.substr(0, sound.size() - random() % 4 * random() % 9);
    for (size_t flips = random() % 3; flips > 0; --flips)
      garbled[random() % garbled.size()] = static_cast<char>(random());
    for (const char* method :
         {"Write", "Read", "Create", "Drop", "Scan", "Prefetch", "Show", "Stats", "Step"}) {
      const Status status = Send(method, garbled).status();
      ASSERT_FALSE(absl::IsUnavailable(status)) << method << ": " << status;
      refused += status.ok() ? 0 : 1;
    }
  }
  EXPECT_GT(refused, 500);
  server_.Stop();
}

}  // namespace
}  // namespace sparsekv
