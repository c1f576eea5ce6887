// The general forms of a store's calls. Most programs use the variable handles in store.h instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sparsekv/spec.h"

namespace sparsekv {

// The most that one call may move: 8 bytes for each key, plus its values. A write counts at least
// one row of weights for each key.
inline constexpr size_t kMaxRequestBytes = size_t{3} << 29;
inline constexpr size_t kMaxVariables = 4096;
inline constexpr size_t kMaxNameBytes = 255;
inline constexpr size_t kMaxAttachmentBytes = size_t{1} << 30;

// One column's values for each key in turn, aligned to four bytes.
template <typename Byte>
struct ColumnData {
  std::string_view name;
  std::span<Byte> bytes;
};
using ColumnIn = ColumnData<const std::byte>;
using ColumnOut = ColumnData<std::byte>;

// What a key without a row reads as: the initializer's value for that key, or zeros.
enum class Missing : uint8_t { kInit, kZeros };

struct KeyNotes;

struct ReadOp {
  std::string_view variable;
  std::span<const Key> keys;
  std::vector<ColumnOut> columns = {};
  Missing missing = Missing::kInit;
  // If not empty, gets 1 for each key that has a row and 0 for the others.
  std::span<uint8_t> found = {};
  // If not null, the variable must be dense and have this shape.
  const Shape* shape = nullptr;
  KeyNotes* notes = nullptr;  // For the library's own use.
};

// The log and the protocol hold these numbers.
enum class WriteKind : uint8_t {
  // One optimizer step. The first column, "weights", holds gradients. "count", "show" and "click"
  // may follow. Repeated keys are summed.
  kPush = 0,
  kAdd = 1,  // Adds to the weights, bypassing the optimizer. Repeated keys are summed.
  // Sets columns. Setting "weights" also resets the columns that are not given. If a key repeats,
  // its last value wins.
  kAssign = 2,
  kErase = 3,   // Takes no columns.
  kInsert = 4,  // Assigns, but only to the keys that have no row.
};

struct WriteOp {
  WriteKind kind = WriteKind::kPush;
  std::string_view variable;
  std::span<const Key> keys;
  std::vector<ColumnIn> columns = {};
  // Replaces the optimizer's learning rate for this push. Zero does not mean "unset".
  std::optional<double> lr = std::nullopt;
  const Shape* shape = nullptr;     // As in ReadOp.
  const KeyNotes* notes = nullptr;  // For the library's own use.
};

struct ScanCursor {
  uint64_t position = 0;
  bool done = false;
  // Scans the keys that wait for admission instead of the rows. Only their counters have meaning.
  bool waiting_keys = false;
};

struct ScanBatch {
  std::vector<Key> keys;
  std::vector<std::vector<std::byte>> columns;  // In the order asked for.
};

struct VariableStats {
  std::string name;
  VariableSpec spec;
  uint64_t steps = 0;
  uint64_t rows = 0;
  uint64_t rows_in_memory = 0;  // The others are only on disk.
  uint64_t memory_bytes = 0;
  uint64_t disk_lookups = 0;  // Keys sought on disk since the variable was opened or loaded.
  uint64_t waiting_keys = 0;  // Counted toward admission, and not among the rows.
  int64_t clock = 0;          // The current period, by which rows expire.
  bool clock_is_set = false;  // Some Shrink has set the clock with ShrinkOptions::now.
  // The pushes and adds to half-precision weights. Their number seeds the next one's rounding.
  uint64_t rounded_writes = 0;
  // Seeds the first values. It comes from the spec's seed and the name, and a load carries it over.
  uint64_t stored_seed = 0;
};

// A background task that has failed at least once since the store was opened.
struct BackgroundError {
  // "recovery_point", "eviction", "log_sync", "compaction", "cleanup" or "follow".
  std::string task;
  uint64_t count = 0;    // Of failed attempts.
  bool ongoing = false;  // The latest attempt failed too. The store keeps trying.
  std::string message;   // Of the latest failure. On a client, it names the server.
};

// On a client, these are totals over all servers.
struct StoreStats {
  std::vector<VariableStats> variables;  // Sorted by name.
  uint64_t memory_bytes = 0;
  uint64_t budget_bytes = 0;
  uint64_t disk_bytes = 0;  // Of spilled rows.
  uint64_t log_bytes = 0;
  std::vector<BackgroundError> background_errors = {};  // At most one for each task.
  uint32_t servers = 1;                                 // How many servers share the keys.
};

// Called a few times a second with the number of rows done. Returning false cancels the call.
using ProgressCallback = std::function<bool(uint64_t rows)>;

struct SaveOptions {
  // Writes only the rows that changed since the directory's last save. A variable whose changes are
  // not known is written in full; see SaveResult::fallbacks.
  bool incremental = false;
  // The caller's own bytes. They are committed together with the rows, and LoadAll returns them.
  std::optional<std::string> attachment = std::nullopt;
  ProgressCallback progress = nullptr;
  // An export for serving: no optimizer state, counters or waiting keys.
  bool weights_only = false;
  // With weights_only, leaves out the rows of click-through variables that score less.
  std::optional<double> min_score = std::nullopt;
  // With weights_only, the type in which the sparse variables' weights are exported.
  std::optional<DType> dtype = std::nullopt;
};

// The save that a read-only store shows.
struct ShownSave {
  uint64_t id = 0;  // It differs from save to save. It is 0 if the store shows none.
  std::optional<std::string> attachment = std::nullopt;
};

struct SaveResult {
  uint64_t rows_written = 0;
  uint64_t bytes_written = 0;
  // For each variable that an incremental save wrote in full, a sentence that says why.
  std::vector<std::string> fallbacks;
  // Writes that the save has on only some servers, since their clients never finished them.
  uint64_t partial_writes = 0;
};

struct LoadOptions {
  // The saved variable's name, if it differs. Not for LoadAll.
  std::string source = {};
  // Keeps the present spec, and starts the optimizer's state and step count afresh.
  bool weights_only = false;
  ProgressCallback progress = nullptr;
  // On a client: the directory is on the client's machine, and its files are sent to the servers.
  bool upload = false;
};

// What Configure may change.
struct SpecChanges {
  std::optional<Optimizer> optimizer = std::nullopt;
  // For these two, an empty outer optional changes nothing. An empty inner one turns the feature
  // off.
  std::optional<std::optional<Admission>> admission = std::nullopt;
  std::optional<std::optional<Idle>> expiry = std::nullopt;
};

struct ShrinkOptions {
  // The clock's new value, such as a day's number. The clock never goes back. Without `now` it
  // advances by one. A variable's first `now` sets the clock without making any row older, unless
  // it is exactly the next period.
  std::optional<int64_t> now = std::nullopt;
  // Also drops the rows whose weights have a smaller Euclidean norm.
  double min_norm = 0;
  // Accepts a `now` above 1,000 times both the clock and the expiry's periods. By default that is
  // refused, since it is most likely in another unit and would expire every row.
  bool allow_jump = false;
};

}  // namespace sparsekv
