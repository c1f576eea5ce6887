// A store's variables, by name.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>

#include "base/mutex.h"
#include "engine/request/requests.h"
#include "table/table.h"

namespace sparsekv {

// A save that an incremental one can build on.
struct SaveMark {
  uint64_t id;
  uint32_t epoch;
  std::string settings;  // What it left out. An increment must leave out the same.
};

// A name with one spec and one table. Loading or configuring replaces the whole object, so a call
// that holds one never sees it change shape.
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
  std::shared_ptr<Table> table;  // Set before the variable is shared.

  // These change only under the journal's lock.
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> writes = 0;
  std::atomic<int64_t> clock = 0;
  std::atomic<int64_t> clock_origin = 0;
  std::atomic<bool> clock_is_set = false;
  std::deque<SaveMark> saves;        // The last few.
  bool retired = false;              // It has left the catalog, and takes no more writes.
  std::atomic<bool> frozen = false;  // Its rows are being rewritten. Writes wait.
};

using VariablePtr = std::shared_ptr<Variable>;

// `spec` must be valid.
VariablePtr NewVariable(Tiers& tiers, std::string_view name, const VariableSpec& spec,
                        uint64_t stored_seed);

// Thread-safe. Put and Remove are for the holder of the journal's lock.
class Catalog {
 public:
  // An error lists the names that there are.
  StatusOr<VariablePtr> Get(std::string_view name) const;
  // Null if there is none.
  VariablePtr Find(std::string_view name) const;
  std::vector<VariablePtr> All() const;
  Status CheckRoomFor(size_t more) const;

  // Both retire the variable that had the name. Let it go only outside the journal's lock, since
  // freeing a table takes time.
  [[nodiscard]] VariablePtr Put(VariablePtr variable);
  [[nodiscard]] VariablePtr Remove(std::string_view name);

  void Thaw(Variable& variable);
  Status WaitUntilThawed(const Variable& variable) const;

 private:
  mutable SharedMutex mutex_;
  mutable std::condition_variable_any thawed_;
  std::map<std::string, VariablePtr, std::less<>> variables_;  // Guarded by mutex_.
};

// "a", "b" and so on, for an error message. It takes a map's keys.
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
