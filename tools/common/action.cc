#include "tools/common/action.h"

#include <atomic>
#include <csignal>

#include "base/interrupt.h"

namespace sparsekv {
namespace {

std::atomic<bool> interrupted = false;

}  // namespace

Action Interruptible(Action action) {
  return [action = std::move(action)] {
    struct sigaction handling{};
    handling.sa_handler = [](int) { interrupted = true; };
    sigaction(SIGTERM, &handling, nullptr);
    handling.sa_flags = SA_RESETHAND;
    sigaction(SIGINT, &handling, nullptr);
    std::signal(SIGPIPE, SIG_IGN);
    const auto check = [] { return interrupted.load(); };
    const InterruptScope scope(check);
    return action();
  };
}

}  // namespace sparsekv
