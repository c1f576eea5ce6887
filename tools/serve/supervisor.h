// Runs child processes, forwards their output with their names as a prefix, and makes sure that
// none outlives the supervisor.
#pragma once

#include <absl/functional/function_ref.h>
#include <sys/types.h>

#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/status.h"

namespace sparsekv {

// A process may have only one Supervisor, and no other children or threads.
class Supervisor {
 public:
  using Environment = std::map<std::string, std::string>;

  struct Child {
    std::string name;
    pid_t pid = 0;
    // The first line of standard output, if Start was given `greets`. That line is not forwarded.
    std::optional<std::string> greeting;
    std::optional<int> wait_status;  // Set once the child has ended.

    // An error if the child was killed or exited with a failure. OK while it runs.
    Status outcome() const;
  };

  // Forks, and returns only in the new process. The original process forwards signals to it, and
  // exits with its status. If the original dies, even by SIGKILL, the new process gets SIGTERM and
  // can still stop the children.
  static StatusOr<std::unique_ptr<Supervisor>> Begin();
  explicit Supervisor(int signals) : signals_(signals) {}
  // Kills every descendant.
  ~Supervisor();

  // Starts `command`, with `environment` added to this process's. The supervisor owns the Child.
  StatusOr<const Child*> Start(std::string name, std::vector<std::string> command,
                               const Environment& environment, bool greets);
  // Forwards the children's output until `done` returns true. Fails if a stop signal comes first,
  // or if `limit` passes.
  Status RunUntil(absl::FunctionRef<bool()> done, std::optional<std::chrono::seconds> limit);
  // Sends SIGTERM to the children. Sends SIGKILL to any that still run after `patience`, or when
  // another stop signal comes.
  void Stop(std::span<const Child* const> children, std::chrono::seconds patience);

 private:
  struct Pipe {
    int descriptor;
    Child* child;
    std::FILE* to;
    bool greets;
    std::string pending;  // An unfinished line.
  };

  // Forwards output and reaps children. Returns the stop signal that arrived, or 0.
  int Poll(int timeout_ms);
  static bool Forward(Pipe& pipe);
  void Reap();

  const int signals_;  // A signalfd.
  std::list<Child> children_;
  std::list<Pipe> pipes_;
};

}  // namespace sparsekv
