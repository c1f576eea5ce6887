// A store's variables, by name.
#pragma once

#include <deque>
#include <map>

#include "base/mutex.h"
#include "engine/request/requests.h"
#include "table/table.h"

namespace sparsekv {

// Stands for the commit lock in annotations, since a variable has no pointer to the CommitOrder
// that owns the real one. Nobody locks it. The callbacks that CommitOrder runs under its lock are
// marked as requiring it.
inline Mutex commit_lock;

// An earlier save of a variable, on which an increment can build.
struct SaveMark {
  uint64_t id;
  uint32_t epoch;
  std::string settings;  // From ServingExport::Settings, or empty. An increment must have the same.
};

// A name, a spec and a table. A load or a configure replaces the whole object, so the spec never
// changes under a call that holds a pointer to it.
struct Variable {
  Variable(std::string_view name, const VariableSpec& spec, uint64_t stored_seed)
      : name(name),
        accessor(spec, stored_seed),
        known_schema(std::make_shared<const KnownSchema>(spec)) {}

  Schema schema() const { return known_schema->view(); }
  RecordSizes record_sizes() const {
    return RecordSizes::OfPayloads(accessor.layout().payload_bytes, accessor.layout().short_bytes);
  }
  Counters counters() const { return {steps, writes, clock, clock_origin, clock_is_set}; }
  void SetCounters(Counters counters) {
    steps = counters.steps;
    writes = counters.writes;
    clock = counters.clock;
    clock_origin = counters.clock_origin;
    clock_is_set = counters.clock_is_set;
  }

  const std::string name;
  const Accessor accessor;
  const std::shared_ptr<const KnownSchema> known_schema;
  // These two are set before the variable is shared.
  std::shared_ptr<Table> table;
  // The id of the cluster's create or load that made it, or 0. A configure keeps it.
  uint64_t made_by = 0;

  // Once the variable is shared, the counters change only under the commit lock. Any thread may
  // read them.
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> writes = 0;
  std::atomic<int64_t> clock = 0;
  std::atomic<int64_t> clock_origin = 0;
  std::atomic<bool> clock_is_set = false;

  // The most recent few, oldest first.
  std::deque<SaveMark> saves ABSL_GUARDED_BY(commit_lock);
  // Whether it has left the catalog, and so takes no more writes.
  bool retired ABSL_GUARDED_BY(commit_lock) = false;
  // The catalog's stamp when it was put there.
  std::atomic<uint64_t> stamp = 0;
};

using VariablePtr = std::shared_ptr<Variable>;

// `spec` must be valid.
VariablePtr NewVariable(Tiers& tiers, std::string_view name, const VariableSpec& spec,
                        uint64_t stored_seed);

// Thread-safe. Once the store is open, call Put and Remove only under the commit lock.
class Catalog {
 public:
  // If there is no such variable, the error lists those that exist.
  StatusOr<VariablePtr> Get(std::string_view name) const;
  // Null if there is none.
  VariablePtr Find(std::string_view name) const;
  std::vector<VariablePtr> All() const;
  size_t size() const;
  Status CheckRoomFor(size_t more) const;

  // Both mark the variable that had the name as retired, and return it. Keep the result until the
  // commit lock is released, since freeing a table is slow.
  [[nodiscard]] VariablePtr Put(VariablePtr variable) ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock);
  [[nodiscard]] VariablePtr Remove(std::string_view name)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock);

  // A number that rises with every Put and Remove. It starts afresh when the store is opened.
  uint64_t stamp() const { return stamp_; }
  // Returns Stale if the variable has been created, dropped or replaced since the catalog had this
  // stamp. Without a name, any variable counts.
  Status CheckUnchanged(std::optional<std::string_view> name, uint64_t since) const;
  // Makes every name count as changed.
  void Outdate() ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_lock) { outdated_before_ = ++stamp_; }

 private:
  std::atomic<uint64_t> stamp_ = 0;
  std::atomic<uint64_t> outdated_before_ = 0;
  mutable SharedMutex mutex_;
  uint64_t last_removal_ ABSL_GUARDED_BY(mutex_) = 0;  // Its stamp.
  std::map<std::string, VariablePtr, std::less<>> variables_ ABSL_GUARDED_BY(mutex_);
};

// Lists a map's first keys, quoted, for an error message.
template <typename Map>
std::string ListNames(const Map& map) {
  constexpr size_t kShown = 20;
  std::string list;
  size_t count = 0;
  for (const auto& entry : map) {
    if (count++ == kShown) return fmt::format("{} and {} more", list, map.size() - kShown);
    list += fmt::format("{}\"{}\"", list.empty() ? "" : ", ", entry.first);
  }
  return list.empty() ? "none" : list;
}

template <typename Map>
Status NoSuchVariable(std::string_view name, const Map& variables) {
  RETURN_IF_ERROR(CheckName(name));
  return NotFound("no variable \"{}\"; the store has: {}", name, ListNames(variables));
}

}  // namespace sparsekv
