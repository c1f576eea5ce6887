// What it costs to have the rows in a server on this host, and not in the caller's process.
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/support/method_handler.h>

#include "bench/harness.h"
#include "rpc/wire/wire.h"

namespace sparsekv {
namespace {

constexpr const char* kEmptyMethod = "/bench.Empty/Call";
constexpr auto kUnary = grpc::internal::RpcMethod::NORMAL_RPC;

class EmptyService final : public grpc::Service {
 public:
  EmptyService() {
    const auto echo = [](EmptyService*, grpc::ServerContext*, const grpc::ByteBuffer* request,
                         grpc::ByteBuffer* reply) {
      *reply = *request;
      return grpc::Status::OK;
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        kEmptyMethod, kUnary,
        new grpc::internal::RpcMethodHandler<EmptyService, grpc::ByteBuffer, grpc::ByteBuffer>(
            echo, this)));
  }
};

// A blocking client of EmptyService, which runs in a process of its own.
class EmptyRpc {
 public:
  EmptyRpc() {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    channel_ = grpc::CreateCustomChannel("ipv4:127.0.0.1:" + server_.ReadLine().value_or(""),
                                         grpc::InsecureChannelCredentials(), arguments);
    method_.emplace(kEmptyMethod, kUnary, channel_);
  }

  void Call() {
    const grpc::Slice nothing;
    grpc::ClientContext context;
    grpc::ByteBuffer reply;
    const grpc::Status status = grpc::internal::BlockingUnaryCall(
        channel_.get(), *method_, &context, grpc::ByteBuffer(&nothing, 1), &reply);
    Require(status.ok(), "the empty call failed");
  }

 private:
  Process server_{{std::filesystem::read_symlink("/proc/self/exe"), "empty-server"}};
  std::shared_ptr<grpc::Channel> channel_;
  std::optional<grpc::internal::RpcMethod> method_;
};

Trial Microseconds(Work call) {
  return [rate = Timed(std::move(call), 1)] { return 1e6 / rate(); };
}

void CompareOneKey(const SparseVariable& over_tcp, uint32_t dim, Batches batches) {
  EmptyRpc empty;
  Floats row(dim);
  const Line line{"Microseconds", "One key, over TCP"};
  const auto times = line.Alternate(
      {{"A pull", Microseconds([&] { Must(over_tcp.Pull(batches.Next().first(1), row)); })},
       {"An empty gRPC call", Microseconds([&] { empty.Call(); })}});
  line.Report("Ratio", Ratios(times[0], times[1]), AtMost(1, 0.7));
}

}  // namespace

void ServeEmptyCalls() {
  // sparsekv turns off this debugging aid of Debian's Abseil, so its peer gets the same help.
  DisableDeadlockDetection();
  EmptyService service;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&service)
                          .SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 32)
                          .BuildAndStart();
  fmt::print("{}\n", port);
  std::fflush(stdout);
  server->Wait();
}

void LocalBenchmark() {
  Batches batches(kRows);
  for (const uint32_t dim : {16, 64}) {
    const ServerProcess server({});
    const auto client = Must(Client::Connect(server.address()));
    const auto tcp_client = Must(Client::Connect(server.address(), {.shared_memory = false}));
    const auto store = Must(LargeScaleKV::Open({}));
    const std::array variables{Fill(*client, dim), SparseVariable(*tcp_client, "emb"),
                               Fill(*store, dim)};
    Floats rows(kBatchKeys * dim);
    Floats expected(rows.size());
    const KeySpan sample = batches.Next();
    Must(variables.back().Pull(sample, expected));
    for (const SparseVariable& emb : variables) {
      Must(emb.Pull(sample, rows));
      Require(rows == expected, "the server and the store in this process disagree");
    }

    const auto pulls = [&](const SparseVariable& emb) {
      return Timed([&] { Must(emb.Pull(batches.Next(), rows)); });
    };
    const Line line{"M keys/s", fmt::format("Pull, dim {}", dim)};
    const auto rates = line.Alternate({{"Shared memory", pulls(variables[0])},
                                       {"TCP", pulls(variables[1])},
                                       {"In this process", pulls(variables[2])}});
    line.Report("Percent, shared memory", Ratios(rates[0], rates[2], 100), AtLeast(45, 60));
    if (dim == 64) CompareOneKey(variables[1], dim, batches);
  }
}

}  // namespace sparsekv
