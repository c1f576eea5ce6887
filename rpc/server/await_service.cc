#include "rpc/server/await_service.h"

#include <grpcpp/grpcpp.h>
#include <grpcpp/support/async_unary_call.h>

#include "base/interrupt.h"
#include "base/logging.h"
#include "base/mutex.h"
#include "rpc/replica/replica.h"
#include "rpc/wire/catching.h"
#include "rpc/wire/misdirected.h"

namespace sparsekv {
namespace {

class AsyncService final : public AwaitService, public grpc::Service {
 public:
  AsyncService(grpc::ServerBuilder& builder, const Readiness& readiness)
      // If this queue were marked as frequently polled, the synchronous server's threads would stop
      // polling for their own calls.
      : readiness_(readiness), queue_(builder.AddCompletionQueue(/*is_frequently_polled=*/false)) {
    AddMethod(new grpc::internal::RpcServiceMethod(path_.c_str(),
                                                   grpc::internal::RpcMethod::NORMAL_RPC, nullptr));
    MarkMethodRaw(0);
    builder.RegisterService(this);
  }

  void Stop() override {
    {
      const MutexLock lock(mutex_);
      shut_down_ = true;
      queue_->Shutdown();
    }
    thread_.joinable() ? thread_.join() : Work();
  }

  void Start() override {
    Accept();
    thread_ = std::thread([this] { Work(); });
  }

  void Drain() override {
    const MutexLock lock(mutex_);
    draining_ = true;
    EndWaits(/*all=*/true);
  }

 private:
  // One call of Await. Its address comes off the completion queue twice: when the call arrives, and
  // when the answer has been sent.
  struct Call {
    grpc::ServerContext context;
    grpc::ByteBuffer request;
    grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer{&context};
    bool arrived = false;

    void Answer(const Handlers::Reply& reply) {
      if (reply.ok()) return writer.Finish(*reply, grpc::Status::OK, this);
      writer.FinishWithError(Refusal(context, reply.status()), this);
    }

    // Leaves out kOwnErrorTrailer, so that the client retries. With that trailer, the client would
    // take UNAVAILABLE to mean that a member of its group has died, and give up.
    void AskToRetry(std::string_view reason) {
      writer.FinishWithError({grpc::UNAVAILABLE, std::string(reason)}, this);
    }
  };

  void EndWaits(bool all) {
    const auto end = [&] {
      if (const auto handlers = readiness_.handlers()) handlers->groups()->EndWaits(all);
      return OkStatus();
    };
    LogIfError(Catching(end), "cannot answer the trainers that wait");
  }

  void Accept() {
    auto* call = new Call;
    RequestAsyncUnary(0, &call->context, &call->request, &call->writer, queue_.get(), queue_.get(),
                      call);
  }

  void Work() {
    for (auto due = std::chrono::system_clock::now();;) {
      if (std::chrono::system_clock::now() >= due) {
        EndWaits(/*all=*/false);
        due = std::chrono::system_clock::now() + kInterruptInterval;
      }
      void* tag = nullptr;
      bool ok = false;
      const auto event = queue_->AsyncNext(&tag, &ok, due);
      if (event == grpc::CompletionQueue::SHUTDOWN) return;
      if (event == grpc::CompletionQueue::GOT_EVENT) Advance(static_cast<Call*>(tag), ok);
    }
  }

  void Advance(Call* call, bool ok) {
    const MutexLock lock(mutex_);
    if (!ok || shut_down_ || std::exchange(call->arrived, true)) {
      delete call;
      return;
    }
    Accept();
    if (draining_) return call->AskToRetry("the server is stopping");
    const std::shared_ptr<Handlers> handlers = readiness_.handlers();
    if (!handlers) return call->AskToRetry(MessageOf(NotReady(call->context, readiness_)));
    const grpc::ByteBuffer request = std::exchange(call->request, {});
    // If Await throws, it has neither answered the call nor kept the callback, so we answer below.
    const Status thrown = Catching([&] {
      handlers->Await({request, call->context.deadline()},
                      [call](const Handlers::Reply& reply) { call->Answer(reply); });
      return OkStatus();
    });
    if (!thrown.ok()) call->Answer(thrown);
  }

  const Readiness& readiness_;
  const std::string path_ = fmt::format("{}Await", kMethodPrefix);
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  Mutex mutex_;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace

grpc::Status Refusal(grpc::ServerContext& context, const Status& status) {
  if (!IsMisdirected(status)) context.AddTrailingMetadata(kOwnErrorTrailer, "1");
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(MessageOf(status).substr(0, kMaxErrorBytes))};
}

Status NotReady(grpc::ServerContext& context, const Readiness& readiness) {
  const Replica* replica = readiness.replica();
  const std::optional<RecoveryReport> report =
      replica != nullptr ? replica->copy().recovery() : readiness.report();
  if (!report) return replica->Refusal();
  context.AddTrailingMetadata(kRecoveryTrailer, report->Encode());
  return Unavailable("the server is recovering: {}% done", report->percent);
}

std::unique_ptr<AwaitService> AwaitService::Add(grpc::ServerBuilder& builder,
                                                const Readiness& readiness) {
  return std::make_unique<AsyncService>(builder, readiness);
}

}  // namespace sparsekv
