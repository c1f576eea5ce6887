#include "rpc/server/health_port.h"

#include <grpcpp/impl/server_builder_option.h>
#include <grpcpp/impl/server_builder_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>

#include "base/bytes.h"
#include "base/system_limits.h"
#include "rpc/wire/addresses.h"

namespace sparsekv {
namespace {

// gRPC would add reflection to every server of the process.
class WithoutPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments*) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

}  // namespace

StatusOr<std::unique_ptr<HealthPort>> HealthPort::Open(const std::string& address,
                                                       std::function<bool()> is_ready) {
  RETURN_IF_ERROR(CheckAddress(address));
  if (UnixPathOf(address)) return InvalidArgument("it needs HOST:PORT, not {}", address);
  const Server::Options open_to_all{.listen = address, .insecure = true};
  ASSIGN_OR_RETURN(const ServerSecrets none, ServerSecrets::Of(open_to_all));
  auto port = std::make_unique<HealthPort>(std::move(is_ready));
  grpc::ServerBuilder builder;
  ASSIGN_OR_RETURN(port->listener_, Listener::Add(builder, open_to_all, none,
                                                  std::max<size_t>(OpenFileLimit() / 32, 8)));
  port->server_ = builder.RegisterService(&port->service_)
                      .SetOption(std::make_unique<WithoutPlugins>())
                      .SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(256).Resize(64 * kMiB))
                      .SetMaxReceiveMessageSize(kKiB)
                      .BuildAndStart();
  if (!port->server_) return IoError("gRPC could not start a server");
  port->listener_->Start();
  port->address_ = fmt::format("{}:{}", HostOf(address), port->listener_->port());
  return port;
}

HealthPort::~HealthPort() {
  listener_.reset();
  if (server_) server_->Shutdown(std::chrono::system_clock::now());
}

}  // namespace sparsekv
