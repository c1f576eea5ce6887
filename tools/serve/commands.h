// The subcommands that run servers and look after them: serve, launch, status, resize and drain.
#pragma once

#include "rpc/replica/options.h"
#include "sparsekv/server.h"
#include "tools/common/action.h"
#include "tools/common/open_store.h"
#include "tools/serve/server_log.h"

namespace sparsekv {

struct ServeArguments {
  LargeScaleKV::Options store;
  Tuning tuning;
  Server::Options server;
  LogFormat log_format = LogFormat::kText;
  ReplicaOptions replica;  // It counts if it has etcd's addresses. Its store and tuning are unused.
};
// Runs one server, and returns after SIGTERM or SIGINT. Call it before starting any thread.
Status Serve(const ServeArguments& arguments);

struct LaunchArguments {
  uint32_t servers = 1;
  uint32_t copies = 1;  // With more, the job gets an etcd of its own.
  uint32_t trainers = 1;
  std::string dir;
  std::vector<std::string> server_flags;
  std::vector<std::string> command;  // The trainers' program and its arguments.
};
// Runs a job's servers and trainers on this machine. Call it before starting any thread, because it
// forks. Only the child process returns; the parent exits with the child's status.
Status Launch(const LaunchArguments& arguments);

// Succeeds if any server answers, whatever state the cluster is in.
Status ShowStatus(const StoreArgument& store, bool json);

Status ResizeCluster(const StoreArgument& store, Client::ResizeOptions options);
Status DrainServer(const StoreArgument& store, const std::string& address);

void AddServe(CLI::App& app, Action& action);
void AddStatus(CLI::App& app, Action& action);
void AddResize(CLI::App& app, Action& action);
void AddDrain(CLI::App& app, Action& action);
void AddLaunch(CLI::App& app, Action& action, const std::vector<std::string>& trainer);

}  // namespace sparsekv
