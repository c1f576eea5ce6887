// A value that comes from files, and follows them when they are replaced.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "base/logging.h"
#include "base/mutex.h"

namespace sparsekv {

// Some text that changes when one of the files does.
std::string StampOfFiles(const std::vector<std::string>& paths);
bool IsRegularFile(const std::string& path);

// Thread-safe. It has no thread: Get looks at the files, once a second at most.
template <typename T>
class Reloading {
 public:
  using Loader = std::function<StatusOr<T>()>;

  // Empty paths are ignored. A pipe can be read only once, so with one the value never changes.
  static StatusOr<std::shared_ptr<Reloading>> From(std::vector<std::string> paths, Loader load) {
    std::erase(paths, "");
    if (!std::ranges::all_of(paths, IsRegularFile)) paths.clear();
    std::string stamp = StampOfFiles(paths);
    ASSIGN_OR_RETURN(T first, load());
    return std::shared_ptr<Reloading>(
        new Reloading(std::move(paths), std::move(load), std::move(stamp), std::move(first)));
  }

  // If the files have become unreadable, it logs that and keeps the last good value.
  std::shared_ptr<const T> Get() {
    const MutexLock lock(mutex_);
    if (paths_.empty() || Clock::now() < look_at_) return value_;
    look_at_ = Clock::now() + std::chrono::seconds(1);
    const std::string stamp = StampOfFiles(paths_);
    const bool changed = std::exchange(stamp_, stamp) != stamp;
    if (!changed && !failing_) return value_;
    StatusOr<T> next = load_();
    failing_ = !next.ok();
    if (changed)
      LogIfError(next.status(), "a file has changed, and its earlier contents stay in use");
    if (next.ok()) value_ = std::make_shared<const T>(*std::move(next));
    return value_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Reloading(std::vector<std::string> paths, Loader load, std::string stamp, T first)
      : paths_(std::move(paths)),
        load_(std::move(load)),
        stamp_(std::move(stamp)),
        value_(std::make_shared<const T>(std::move(first))) {}

  const std::vector<std::string> paths_;
  const Loader load_;
  Mutex mutex_;
  std::string stamp_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const T> value_ ABSL_GUARDED_BY(mutex_);
  bool failing_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point look_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
