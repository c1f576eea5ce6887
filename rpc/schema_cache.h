#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "engine/requests.h"

namespace sparsekv {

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
    {
      const std::lock_guard lock(mutex_);
      if (const Clock::time_point now = Clock::now(); now - emptied_ > max_age_) {
        known_.clear();
        emptied_ = now;
      }
      if (const auto known = known_.find(name); known != known_.end()) return known->second;
    }
    ASSIGN_OR_RETURN(const VariableSpec spec, fetch_(name));
    const std::lock_guard lock(mutex_);
    if (known_.size() >= kMaxVariables) known_.clear();
    return known_[std::string(name)] =
               std::make_shared<KnownSchema>(KnownSchema{spec, ColumnsOf(spec)});
  }

  void Forget() {
    const std::lock_guard lock(mutex_);
    known_.clear();
  }

  // Someone else may have replaced a variable, so a refusal makes us ask again, and check again.
  Status CheckAfresh(absl::FunctionRef<Status()> check) {
    const Status status = check();
    if (!absl::IsInvalidArgument(status)) return status;
    Forget();
    return check();
  }

 private:
  const Fetch fetch_;
  const Clock::duration max_age_;
  std::mutex mutex_;  // Guards the rest.
  Clock::time_point emptied_ = Clock::now();
  std::map<std::string, std::shared_ptr<const KnownSchema>, std::less<>> known_;
};

}  // namespace sparsekv
