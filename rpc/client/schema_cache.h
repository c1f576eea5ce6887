#pragma once

#include <chrono>
#include <map>

#include "base/mutex.h"
#include "engine/request/requests.h"

namespace sparsekv {

// A client's memory of variables' specs, which lets it check a call without a round trip. The
// communicator and Python use it too, through Store::FindSchema. Thread-safe.
class SchemaCache {
 public:
  using Fetch = std::function<StatusOr<VariableSpec>(std::string_view name)>;

  explicit SchemaCache(Fetch fetch) : fetch_(std::move(fetch)) {}

  // Fetches a spec that it lacks, or returns null unless `may_fetch`.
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
    // If the cache was emptied meanwhile, this spec may be from before the change that emptied it.
    if (generation == generation_) known_[std::string(name)] = schema;
    return schema;
  }

  void Forget() {
    const MutexLock lock(mutex_);
    Clear();
  }

  // Call it with any spec that a server reports.
  void ForgetIfChanged(std::string_view name, const VariableSpec& present) {
    const MutexLock lock(mutex_);
    const auto known = known_.find(name);
    if (known != known_.end() && known->second->spec != present) Clear();
  }

 private:
  using Clock = std::chrono::steady_clock;

  // No server refuses a push that lacks counts. So if another client turns admission on, this one
  // finds out only by asking again.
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
