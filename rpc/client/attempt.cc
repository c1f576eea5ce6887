#include "rpc/client/attempt.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;

class PlainAttempt final : public Attempt {
 public:
  PlainAttempt(Call& call, bool retry, Clock::time_point deadline, grpc::CompletionQueue& queue,
               void* tag)
      : call_(call), retry_(retry), tag_(tag) {
    context_.set_deadline(ToGrpc(deadline));
    call.server->Authorize(context_);
    grpc::GenericStub stub(call.server->channel());
    path_.append(kMethodPrefix).append(call.method);
    if (call.messages == 1) {
      unary_ = stub.PrepareUnaryCall(&context_, path_, call.message(0, retry), &queue);
      unary_->StartCall();
      unary_->Finish(&reply_, &status_, tag);
    } else {
      stage_ = Stage::kWriting;
      stream_ = stub.PrepareCall(&context_, path_, &queue);
      stream_->StartCall(tag);
    }
  }

  bool Advance(bool ok) override {
    if (stage_ == Stage::kFinishing) return true;
    if (!ok || stage_ == Stage::kReading) {
      stage_ = Stage::kFinishing;
      stream_->Finish(&status_, tag_);
    } else if (sent_ == call_.messages) {
      stage_ = Stage::kReading;
      stream_->Read(&reply_, tag_);
    } else {
      const grpc::ByteBuffer message = call_.message(sent_++, retry_);
      stream_->Write(
          message,
          sent_ == call_.messages ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
          tag_);
    }
    return false;
  }

  void Cancel() override { context_.TryCancel(); }

  const grpc::ByteBuffer& reply() const override { return reply_; }
  Status status() const override {
    if (Says("Ssl handshake failed") || Says("is not in peer certificate")) {
      return absl::UnauthenticatedError(
          "TLS failed, as it does if either side distrusts the other's certificate, or the server "
          "has none: " +
          status_.error_message());
    }
    return {static_cast<absl::StatusCode>(status_.error_code()), status_.error_message()};
  }
  bool refused_by_server() const override {
    return context_.GetServerTrailingMetadata().count(kOwnErrorTrailer) != 0;
  }

  std::optional<RecoveryReport> recovery_report() const override {
    if (status_.ok()) return std::nullopt;
    const auto& trailers = context_.GetServerTrailingMetadata();
    const auto found = trailers.find(kRecoveryTrailer);
    if (found == trailers.end()) return std::nullopt;
    return RecoveryReport::Decode({found->second.data(), found->second.size()});
  }

  bool worth_retrying() const override {
    if (Says("larger than max")) return false;
    switch (static_cast<grpc::StatusCode>(status().code())) {
      // If Await's handler returns UNAVAILABLE, a member of the group has died, and that is final.
      case grpc::UNAVAILABLE:
        return call_.method != "Await" || !refused_by_server();
      // gRPC itself uses these for some broken connections, and for a server with no free thread.
      case grpc::CANCELLED:
      case grpc::UNKNOWN:
      case grpc::INTERNAL:
      case grpc::RESOURCE_EXHAUSTED:
        return !refused_by_server();
      default:
        return false;
    }
  }

 private:
  enum class Stage : uint8_t { kWriting, kReading, kFinishing };

  // Whether gRPC's own error message contains `phrase`. Some causes have no status code of their
  // own.
  bool Says(std::string_view phrase) const {
    return !status_.ok() && !refused_by_server() &&
           status_.error_message().find(phrase) != std::string::npos;
  }

  Call& call_;
  const bool retry_;
  void* const tag_;
  std::string path_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> unary_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  Stage stage_ = Stage::kFinishing;
  size_t sent_ = 0;
  grpc::ByteBuffer reply_;
  grpc::Status status_;
};

}  // namespace

gpr_timespec ToGrpc(Clock::time_point time) {
  const auto left = std::chrono::duration_cast<std::chrono::microseconds>(time - Clock::now());
  // gRPC rounds any other time up to its next millisecond, and would sleep until then.
  if (left.count() <= 0) return gpr_inf_past(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(left.count(), GPR_TIMESPAN));
}

std::unique_ptr<Attempt> Attempt::Plain(Call& call, bool retry, Clock::time_point deadline,
                                        grpc::CompletionQueue& queue, void* tag) {
  return std::make_unique<PlainAttempt>(call, retry, deadline, queue, tag);
}

}  // namespace sparsekv
