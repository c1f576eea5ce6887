// Child processes whose output is passed on with a prefix, and which never outlive their owner.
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

// One for the process, which must have no other children or threads of its own.
class Supervisor {
 public:
  using Environment = std::map<std::string, std::string>;

  struct Child {
    std::string name;
    pid_t pid = 0;
    // Its first line of standard output, if that was asked for. It is not passed on.
    std::optional<std::string> greeting;
    std::optional<int> wait_status;

    // An error that says how, if it has ended badly.
    Status outcome() const;
  };

  // Goes on in a new process, which gets SIGTERM when the one that the user started ends, however
  // that happens. The first process only passes signals on, and exits as the second does.
  static StatusOr<std::unique_ptr<Supervisor>> Begin();
  explicit Supervisor(int signals) : signals_(signals) {}
  // Kills every descendant.
  ~Supervisor();

  // `environment` is added to ours.
  StatusOr<const Child*> Start(std::string name, std::vector<std::string> command,
                               const Environment& environment, bool greets);
  // Passes output on until `done`. An error if a signal or the deadline comes first.
  Status RunUntil(absl::FunctionRef<bool()> done, std::optional<std::chrono::seconds> limit);
  // SIGTERM, and SIGKILL after `patience` or a signal of the user's.
  void Stop(std::span<const Child* const> children, std::chrono::seconds patience);

 private:
  struct Pipe {
    int descriptor;
    Child* child;
    std::FILE* to;
    bool greets;
    std::string pending;
  };

  // Returns the signal of the user's that came, or 0.
  int Poll(int timeout_ms);
  static bool Forward(Pipe& pipe);
  void Reap();

  const int signals_;
  std::list<Child> children_;
  std::list<Pipe> pipes_;
};

}  // namespace sparsekv
