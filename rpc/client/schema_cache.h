// A client's cache of variables' specs, which lets it check a call without a round trip.
#pragma once

#include <chrono>
#include <map>

#include "base/mutex.h"
#include "engine/request/requests.h"

namespace sparsekv {

// The communicator and Python use it too, through Store::FindSchema. Thread-safe.
class SchemaCache {
 public:
  using Fetch = std::function<StatusOr<VariableSpec>(std::string_view name)>;

  explicit SchemaCache(Fetch fetch) : fetch_(std::move(fetch)) {}

  // If the spec is not cached, fetches it, or returns null if `may_fetch` is false.
  StatusOr<std::shared_ptr<const KnownSchema>> Get(std::string_view name, bool may_fetch = true) {
    MutexLock lock(mutex_);
    if (Clock::now() - emptied_ > kLifetime || known_.size() >= kMaxVariables) Clear();
    if (const auto known = known_.find(name); known != known_.end()) return known->second;
    if (!may_fetch) return nullptr;
    const uint64_t generation = generation_;
    lock.unlock();
    ASSIGN_OR_RETURN(const VariableSpec spec, fetch_(name));
    auto schema = std::make_shared<const KnownSchema>(spec);
    lock.lock();
    // If anything was forgotten meanwhile, this spec may be from before the change that caused it.
    if (generation == generation_) known_[std::string(name)] = schema;
    return schema;
  }

  void Forget() {
    const MutexLock lock(mutex_);
    Clear();
  }

  void Forget(std::string_view name) {
    const MutexLock lock(mutex_);
    known_.erase(std::string(name));
    ++generation_;
  }

  // Call it with any spec that a server reports.
  void ForgetIfChanged(std::string_view name, const VariableSpec& present) {
    const MutexLock lock(mutex_);
    const auto known = known_.find(name);
    if (known != known_.end() && known->second->spec != present) Clear();
  }

 private:
  using Clock = std::chrono::steady_clock;

  // The cache is emptied this often. A stale spec does not always cause an error: if another client
  // turns admission on, servers still accept this client's pushes, which lack the counts.
  static constexpr std::chrono::seconds kLifetime{10};

  void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    known_.clear();
    emptied_ = Clock::now();
    ++generation_;
  }

  const Fetch fetch_;
  Mutex mutex_;
  Clock::time_point emptied_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  uint64_t generation_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, std::shared_ptr<const KnownSchema>, std::less<>> known_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
