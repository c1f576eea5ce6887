#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <csignal>

#include "base/sizes.h"
#include "rpc/security.h"
#include "tools/commands.h"

namespace sparsekv {

Status Serve(const ServeArguments& arguments) {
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
  ASSIGN_OR_RETURN(serving.token, FindToken(arguments.token_file));
  // Before a recovery that may take minutes.
  RETURN_IF_ERROR(CheckExposure(serving.listen, serving));

  spdlog::logger log("sparsekv", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  LargeScaleKV::Options opening = arguments.store;
  if (opening.source) {
    opening.source->on_follow = [&log, save = opening.source->path](const Status& status) {
      if (status.ok()) return log.info("serving the latest save in {}", save);
      log.warn("not up to date with {}: {}", save, MessageOf(status));
    };
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> store, Engine::Open(opening, arguments.tuning));
  ASSIGN_OR_RETURN(const StoreStats stats, store->Stats());
  ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(*store, serving));
  const LargeScaleKV::Options& options = store->options();
  log.info("server {} of {}, with {} variables, a budget of {} and {}", options.server_index,
           options.server_count, stats.variables.size(), FormatSize(options.memory_bytes),
           options.source        ? "a read-only copy of " + options.source->path
           : options.dir.empty() ? "no directory, so nothing persists"
                                 : "the directory " + options.dir);
  fmt::print("listening on {}\n", server->address());
  if (!serving.metrics.empty()) fmt::print("metrics on {}\n", server->metrics_address());
  std::fflush(stdout);

  int signal = 0;
  sigwait(&stop_signals, &signal);
  log.info("stopping");
  // A second signal ends the process at once, which the log makes safe.
  pthread_sigmask(SIG_UNBLOCK, &stop_signals, nullptr);
  server.reset();
  RETURN_IF_ERROR(store->Close());
  log.info("closed");
  return OkStatus();
}

}  // namespace sparsekv
