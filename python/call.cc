#include "python/call.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "base/interrupt.h"

namespace sparsekv::python {
namespace {

thread_local nb::handle before_next_use;

void TakeGil(PyThreadState* state) noexcept {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // An exiting interpreter ends a daemon thread here by unwinding its stack, which would abort
    // the process. So block the thread until the process ends.
    for (;;) pause();
  }
}

// Whether Ctrl-C should end the call. Python's signal handlers never run inside a call, since one
// that uses the store could deadlock. If the program has a SIGINT handler of its own, the call goes
// on and the handler runs afterwards.
bool TakeKeyboardInterrupt() {
  if (PyOS_InterruptOccurred() == 0) return false;
  const nb::module_ signals = nb::module_::import_("_signal");
  if (signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"))) return true;
  PyErr_SetInterrupt();
  return false;
}

}  // namespace

void RunWithoutGil(absl::FunctionRef<Status()> body) {
  PyThreadState* state = PyEval_SaveThread();
  const auto interrupted = [&state] {
    TakeGil(state);
    const bool taken = TakeKeyboardInterrupt();
    state = PyEval_SaveThread();
    return taken;
  };
  const InterruptScope scope(interrupted);
  Status status;
  try {
    status = body();
  } catch (const std::exception& error) {
    status = ResourceExhausted("the system refused memory or a thread: {}", error.what());
  }
  TakeGil(state);

  if (scope.fired()) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw nb::python_error();
  }
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("sparsekv._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()).c_str(),
                               nb::bytes(status.message().data(), status.message().size()));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void DestroyWithoutGil(std::shared_ptr<void> object) noexcept {
  PyThreadState* state = PyEval_SaveThread();
  object.reset();
  TakeGil(state);
}

void CallBeforeNextUse(nb::handle function) { before_next_use = function; }

void BeforeUse() {
  if (const nb::handle function = std::exchange(before_next_use, {})) function();
}

unsigned ForkDepth() {
  static std::atomic<unsigned> depth = 1;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

Status Claim(Runtime runtime) {
  // For each runtime, the ForkDepth of its first use, or 0.
  static std::array<std::atomic<unsigned>, 2> first_used_at{};
  unsigned depth = 0;
  if (first_used_at[static_cast<size_t>(runtime)].compare_exchange_strong(depth, ForkDepth()) ||
      depth == ForkDepth()) {
    return OkStatus();
  }
  return FailedPrecondition(
      "this process was forked from one that had used {}, which does not survive a fork; start it "
      "with the \"spawn\" method",
      runtime == Runtime::kGrpc ? "gRPC" : "RocksDB");
}

}  // namespace sparsekv::python
