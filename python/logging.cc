// Queues the library's log messages for sparsekv/_logging.py. The log callback runs under a store's
// locks, so it must never wait for the GIL.
#include <pthread.h>

#include <condition_variable>

#include "base/logging.h"
#include "base/mutex.h"
#include "python/bindings.h"

namespace sparsekv::python {
namespace {

constexpr size_t kMaxMessages = 1000;
constexpr size_t kMaxMessageBytes = 4096;

// Thread-safe. When it is full, it drops new messages and counts them.
class LogQueue {
 public:
  struct Contents {
    std::vector<std::pair<LogLevel, std::string>> messages;
    uint64_t dropped = 0;
  };

  void Put(LogLevel level, std::string_view message) {
    const MutexLock lock(mutex_);
    if (contents_.messages.size() < kMaxMessages) {
      contents_.messages.emplace_back(level, message.substr(0, kMaxMessageBytes));
    } else {
      ++contents_.dropped;
    }
    filled_.notify_all();
  }

  void WaitForMessage() {
    MutexLock lock(mutex_);
    filled_.wait(
        lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !contents_.messages.empty(); });
  }

  Contents Take() {
    const MutexLock lock(mutex_);
    return std::exchange(contents_, {});
  }

 private:
  Mutex mutex_;
  std::condition_variable filled_;
  Contents contents_ ABSL_GUARDED_BY(mutex_);
};

// The queue is never destroyed, since a thread still waits on it at exit. A forked child gets a new
// queue, since the old one has the parent's messages and its lock may have been held.
LogQueue& TheQueue() {
  static auto* queue = new LogQueue;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { queue = new LogQueue; });
  return *queue;
}

void QueueLog(bool on) {
  const LogCallback put = [](LogLevel level, std::string_view message) {
    TheQueue().Put(level, message);
  };
  SetLogCallback(on ? put : nullptr);
}

nb::tuple TakeLog() {
  const LogQueue::Contents contents = TheQueue().Take();
  nb::list messages;
  for (const auto& [level, message] : contents.messages)
    messages.append(nb::make_tuple(level, ToBytes(message)));
  return nb::make_tuple(messages, contents.dropped);
}

}  // namespace

void BindLogging(nb::module_& module) {
  nb::enum_<LogLevel>(module, "LogLevel")
      .value("info", LogLevel::kInfo)
      .value("warning", LogLevel::kWarning)
      .value("error", LogLevel::kError);
  module.def("queue_log", QueueLog);
  module.def("wait_for_log", [] { Call([] { return TheQueue().WaitForMessage(), OkStatus(); }); });
  module.def("take_log", TakeLog);
  // For tests: as if the library had logged it.
  module.def("log", [](LogLevel level, const nb::bytes& message) {
    LogMessage(level, FromBytes(message));
  });
}

}  // namespace sparsekv::python
