// `sparsekv serve`, which runs one server.
#include <csignal>
#include <future>

#include "base/interrupt.h"
#include "base/logging.h"
#include "base/sizes.h"
#include "base/system_limits.h"
#include "rpc/server/early_server.h"
#include "tools/common/open_store.h"
#include "tools/serve/commands.h"

namespace sparsekv {
namespace {

// After a stop signal, a store that is still opening gets this long to finish. If it does, it is
// closed cleanly.
constexpr std::chrono::seconds kOpeningGrace{2};

template <typename... Args>
void LogInfo(fmt::format_string<Args...> format, Args&&... args) {
  LogMessage(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

bool IsPending(const sigset_t& signals) {
  sigset_t pending;
  sigpending(&pending);
  sigandset(&pending, &pending, &signals);
  return sigisemptyset(&pending) == 0;
}

// Runs `start`. If a stop signal comes and that does not end within kOpeningGrace, exits the
// process. That is safe, since a recovery can be repeated and nothing has been served yet. If it
// does end, the signal stays pending for the caller.
template <typename Start>
auto StartUnlessStopped(const Start& start, const sigset_t& stop_signals) {
  auto started = std::async(std::launch::async, start);
  const auto ends_within = [&](std::chrono::milliseconds time) {
    return started.wait_for(time) == std::future_status::ready;
  };
  while (!ends_within(kInterruptInterval)) {
    if (!IsPending(stop_signals) || ends_within(kOpeningGrace)) continue;
    LogInfo("stopping before the store is open; the next start will recover it");
    std::_Exit(0);
  }
  return started.get();
}

// Opens the store of a server without etcd.
StatusOr<std::unique_ptr<Engine>> OpenStore(const ServeArguments& arguments, EarlyServer& server) {
  LargeScaleKV::Options opening = arguments.store;
  if (opening.source) {
    // The store logs its own failures.
    opening.source->on_follow = [save = opening.source->path](const Status& status) {
      if (status.ok()) LogInfo("serving the latest save in {}", save);
    };
  }
  Tuning tuning = arguments.tuning;
  tuning.on_recovery = [&arguments,
                        tell_clients = server.progress_callback()](RecoveryProgress progress) {
    tell_clients(progress);
    if (arguments.tuning.on_recovery) arguments.tuning.on_recovery(progress);
  };
  return Engine::Open(opening, tuning);
}

Status ServeStore(Engine& store, EarlyServer& server) {
  ASSIGN_OR_RETURN(const StoreStats stats, store.Stats());
  RETURN_IF_ERROR(server.Serve(store));
  const LargeScaleKV::Options& options = store.options();
  LogInfo("server {} of {}, with {} variables, a budget of {} and {}", options.server_index,
          options.server_count, stats.variables.size(), FormatSize(options.memory_bytes),
          options.source        ? "a read-only copy of " + options.source->path
          : options.dir.empty() ? "no directory, so nothing persists"
                                : "the directory " + options.dir);
  return OkStatus();
}

Status ServeUntilStopped(const ServeArguments& arguments) {
  // Threads inherit the mask, so the signals come only to the sigwait below.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // A log that nobody reads any more, or a file-size limit, must not kill the server.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  Server::Options serving = arguments.server;
  serving.token = DefaultToken();
  // The store and the server size themselves to this limit.
  RaiseOpenFileLimit();

  // Order matters: the server must be destroyed before the store.
  std::unique_ptr<Engine> store;
  // Listen before opening the store, so that clients can watch a recovery that may take minutes.
  ASSIGN_OR_RETURN(std::unique_ptr<EarlyServer> server, EarlyServer::Listen(serving));

  if (arguments.replica.etcd.addresses.empty()) {
    const auto open = [&] { return OpenStore(arguments, *server); };
    ASSIGN_OR_RETURN(store, StartUnlessStopped(open, stop_signals));
    RETURN_IF_ERROR(ServeStore(*store, *server));
  } else {
    ReplicaOptions replica = arguments.replica;
    replica.store = arguments.store;
    replica.tuning = arguments.tuning;
    const auto join = [&] { return server->JoinCluster(replica); };
    RETURN_IF_ERROR(StartUnlessStopped(join, stop_signals));
  }
  fmt::print("listening on {}\n", server->address());
  if (!serving.metrics.empty()) fmt::print("metrics on {}\n", server->metrics_address());
  if (!serving.health.empty()) fmt::print("health on {}\n", server->health_address());
  std::fflush(stdout);

  int signal = 0;
  sigwait(&stop_signals, &signal);
  LogInfo("stopping");
  // A second signal ends the process at once. The next start then recovers, as after a crash.
  pthread_sigmask(SIG_UNBLOCK, &stop_signals, nullptr);
  RETURN_IF_ERROR(server->Stop());
  server.reset();
  if (store) RETURN_IF_ERROR(store->Close());
  LogInfo("closed");
  return OkStatus();
}

}  // namespace

Status Serve(const ServeArguments& arguments) {
  const ServerLog log(arguments.log_format);
  if (arguments.log_format == LogFormat::kText) return ServeUntilStopped(arguments);
  // Every line on standard error must be JSON, so the caller may not print the error.
  LogGrpcsMessages();
  const Status served = ServeUntilStopped(arguments);
  if (served.ok()) return served;
  LogMessage(LogLevel::kError, MessageOf(served));
  std::_Exit(1);
}

}  // namespace sparsekv
