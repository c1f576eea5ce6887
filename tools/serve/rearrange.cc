// The subcommands that move work between a cluster's servers: resize and drain.
#include "base/sizes.h"
#include "tools/serve/commands.h"

namespace sparsekv {
namespace {

StatusOr<std::unique_ptr<Client>> Connect(const StoreArgument& store) {
  if (!store.remote())
    return InvalidArgument("give a server of the cluster, written as grpc://host:port");
  const Client::Options options = ClientOptions(store);
  return Client::Connect(store.location, options);
}

}  // namespace

Status ResizeCluster(const StoreArgument& store, Client::ResizeOptions options) {
  ASSIGN_OR_RETURN(const auto client, Connect(store));
  RETURN_IF_ERROR(ResizeWithProgress(*client, std::move(options)));
  ASSIGN_OR_RETURN(const StoreStats stats, client->Stats());
  uint64_t rows = 0;
  for (const VariableStats& variable : stats.variables) rows += variable.rows;
  fmt::print("resized: {} rows in {} share{}\n", FormatCount(rows), stats.servers,
             stats.servers == 1 ? "" : "s");
  return client->Close();
}

Status DrainServer(const StoreArgument& store, const std::string& address) {
  ASSIGN_OR_RETURN(const auto client, Connect(store));
  RETURN_IF_ERROR(client->Drain(address));
  fmt::print("{} is drained, and can be stopped\n", address);
  return client->Close();
}

}  // namespace sparsekv
