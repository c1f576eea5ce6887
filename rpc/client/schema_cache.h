#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "engine/request/requests.h"

namespace sparsekv {

// No server refuses a push that lacks counts, so we learn only by asking that someone else has
// turned admission on.
inline constexpr auto kSchemaLife = std::chrono::seconds(10);

struct KnownSchema {
  VariableSpec spec;
  std::vector<Column> columns;

  Schema view() const { return {spec, columns}; }
};

// Variables' specs, as they were when last fetched. Thread-safe.
class SchemaCache {
 public:
  using Fetch = std::function<StatusOr<VariableSpec>(std::string_view name)>;

  using Clock = std::chrono::steady_clock;

  explicit SchemaCache(Fetch fetch, Clock::duration max_age = Clock::duration::max())
      : fetch_(std::move(fetch)), max_age_(max_age) {}

  StatusOr<std::shared_ptr<const KnownSchema>> Get(std::string_view name) {
    std::unique_lock lock(mutex_);
    if (Clock::now() - emptied_ > max_age_ || known_.size() >= kMaxVariables) Clear();
    if (const auto known = known_.find(name); known != known_.end()) return known->second;
    const uint64_t generation = generation_;
    lock.unlock();
    ASSIGN_OR_RETURN(const VariableSpec spec, fetch_(name));
    auto schema = std::make_shared<const KnownSchema>(KnownSchema{spec, ColumnsOf(spec)});
    lock.lock();
    // Otherwise it may be older than the change that made someone forget.
    if (generation == generation_) known_[std::string(name)] = schema;
    return schema;
  }

  void Forget() {
    const std::lock_guard lock(mutex_);
    Clear();
  }

  // Someone else may have replaced a variable, so a refusal makes us ask again, and check again.
  Status CheckAfresh(absl::FunctionRef<Status()> check) {
    const Status status = check();
    if (!absl::IsInvalidArgument(status)) return status;
    Forget();
    return check();
  }

 private:
  void Clear() {
    known_.clear();
    emptied_ = Clock::now();
    ++generation_;
  }

  const Fetch fetch_;
  const Clock::duration max_age_;
  std::mutex mutex_;  // Guards the rest.
  Clock::time_point emptied_ = Clock::now();
  uint64_t generation_ = 0;
  std::map<std::string, std::shared_ptr<const KnownSchema>, std::less<>> known_;
};

}  // namespace sparsekv
