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

  StatusOr<std::shared_ptr<const KnownSchema>> Get(std::string_view name, Store::Lookup lookup) {
    MutexLock lock(mutex_);
    const auto known = known_.find(name);
    if (lookup == Store::Lookup::kCacheOnly)
      return known == known_.end() ? nullptr : known->second.schema;
    if (lookup == Store::Lookup::kCacheFirst && known != known_.end() &&
        Clock::now() - known->second.fetched_at <= kLifetime)
      return known->second.schema;

    const uint64_t generation = generation_;
    lock.unlock();
    const StatusOr<VariableSpec> spec = fetch_(name);
    lock.lock();
    if (absl::IsNotFound(spec.status()) || known_.size() >= kMaxVariables) Clear();
    RETURN_IF_ERROR(spec.status());
    auto schema = std::make_shared<const KnownSchema>(*spec);
    // If the cache was emptied meanwhile, this spec may be from before the change that caused it.
    if (generation == generation_) known_[std::string(name)] = {schema, Clock::now()};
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
    if (known != known_.end() && known->second.schema->spec != present) Clear();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct CachedSchema {
    std::shared_ptr<const KnownSchema> schema;
    Clock::time_point fetched_at;
  };

  // An entry is fetched again once it is this old. A stale spec does not always cause an error: if
  // another client turns admission on, servers still accept this client's pushes, which lack the
  // counts.
  static constexpr std::chrono::seconds kLifetime{10};

  void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    known_.clear();
    ++generation_;
  }

  const Fetch fetch_;
  Mutex mutex_;
  uint64_t generation_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, CachedSchema, std::less<>> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparsekv
