// Validates reads and writes, and merges a write's repeated keys. Clients and servers share this
// code, so they give the same errors and bit-identical sums.
#pragma once

#include <absl/functional/function_ref.h>

#include "accessor/accessor.h"
#include "engine/request/row_sums.h"
#include "sparsekv/store.h"

namespace sparsekv {

inline constexpr size_t kMaxOps = 4 * kMaxVariables;  // The most ops in one write.
// A prefetch ignores any keys beyond this many.
inline constexpr size_t kMaxPrefetchKeys = 1 << 18;

// The error for a call that rests on an old view of the cluster, or that meets an undecided change.
// The server that returns it has done nothing, though others may have. Coordinator::WithView then
// takes a new view and repeats the call.
// NOLINTNEXTLINE(readability-identifier-naming): called like a function.
inline constexpr ErrorMaker<absl::StatusCode::kOutOfRange> Stale;
inline bool IsStale(const Status& status) { return absl::IsOutOfRange(status); }
// Gives a Stale error another code, for a caller that will not repeat the call.
inline Status UnlessStale(const Status& status, absl::StatusCode code) {
  return IsStale(status) ? Status(code, status.message()) : status;
}

Status CheckName(std::string_view name);
// Puts the variable's name before an error's message.
Status InVariable(const Status& status, std::string_view name);
Status CheckCreate(std::string_view name, const VariableSpec& spec, const WriteOp* first_rows);
// Fails, naming the differences, unless a variable that exists has the spec that a create wants.
Status CheckSameSpec(std::string_view name, const VariableSpec& present,
                     const VariableSpec& wanted);
// Fails unless `name` is count, show or click, the columns that may follow a push's gradient.
Status CheckTallyName(std::string_view name);
Status CheckShrink(const ShrinkOptions& options);
// Refuses an options.now so far beyond `clock` that it is probably in another unit. Use it only
// once a user has set the clock. `periods` comes from the variable's expiry, or is 0.
Status CheckClockJump(int64_t clock, uint64_t periods, const ShrinkOptions& options);

// Whether the values of a repeated key are summed. In other kinds of write, the last value wins.
inline bool SumsRepeats(WriteKind kind) {
  return kind == WriteKind::kPush || kind == WriteKind::kAdd;
}

// Whether the write rounds its results stochastically, to half precision. The randomness depends on
// the count of such writes, so every server must get each one, even a server with none of its keys.
inline bool RoundsAtRandom(WriteKind kind, const VariableSpec& spec) {
  return spec.dtype != DType::kFloat32 && SumsRepeats(kind);
}

// Adds up the bytes of one call, and fails once they exceed kMaxRequestBytes.
class RequestSize {
 public:
  Status Add(size_t keys, size_t value_bytes_per_key);
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// A variable's spec and columns: all that is needed to validate a call. It owns neither.
struct Schema {
  const VariableSpec& spec;
  std::span<const Column> columns;
};

// A schema that owns its spec and columns, and so can outlive the variable.
struct KnownSchema {
  explicit KnownSchema(const VariableSpec& given)
      : spec(given), columns(ColumnsOf(given)), json(ToJson(given)) {}

  Schema view() const { return {spec, columns}; }

  const VariableSpec spec;
  const std::vector<Column> columns;
  const std::string json;  // The spec, as Python reads it.
};

// Validates a read. Returns the index and size of each column that the op asks for.
StatusOr<std::vector<ColumnPlace>> CheckRead(const ReadOp& op, Schema schema, RequestSize& size);

// Validates a write without merging it. So it misses two errors that MergedWrite finds: a sum that
// overflows, and a key that belongs to another server.
Status CheckWrite(const WriteOp& op, Schema schema, RequestSize& size);

// Checks only that the op's values fit their columns: finite, and in range. The error does not name
// the variable.
Status CheckValues(const WriteOp& op, Schema schema);

// Runs `check`, which validates a call against the schemas that Store::FindSchema gives for this
// Lookup. Cached ones may be out of date, if another client has replaced a variable. So after an
// InvalidArgument, it runs `check` once more with fresh ones.
inline Status CheckWithFreshSchemas(absl::FunctionRef<Status(Store::Lookup)> check) {
  const Status status = check(Store::Lookup::kCacheFirst);
  return absl::IsInvalidArgument(status) ? check(Store::Lookup::kFresh) : status;
}

// A validated write in which each key appears once. It points into the op's arrays, which must
// outlive it.
class MergedWrite {
 public:
  // kAny skips the check of the values. Replay uses it, since they were checked when first written.
  enum class Values : uint8_t { kMustBeFinite, kAny };

  static StatusOr<MergedWrite> From(const WriteOp& op, Schema schema, const Routes& routes,
                                    RequestSize& size, Values values = Values::kMustBeFinite);

  const KeyBatch& batch() const { return batch_; }
  // The columns written. For a push, these are the weights and then the tallies that the variable
  // keeps, whether or not the op gave them.
  std::span<const std::string_view> names() const { return names_; }
  std::span<const ColumnPlace> places() const { return places_; }
  Tallies tallies(size_t entry) const { return tallies_.empty() ? Tallies() : tallies_[entry]; }
  // For each entry of the batch, a pointer to its value in the column names()[column].
  const std::byte* const* values(size_t column) const {
    return values_.data() + column * batch_.entries().size();
  }

 private:
  Status Merge(const WriteOp& op, Schema schema, const Routes& routes, RequestSize& size,
               Values values);
  Status SumGradients(const WriteOp& op);
  void SumTallies(const WriteOp& op, const VariableSpec& spec);

  KeyBatch batch_;
  std::vector<std::string_view> names_;
  std::vector<ColumnPlace> places_;
  Buffer<const std::byte*> values_;
  Buffer<float> sums_;
  std::vector<Tallies> tallies_;
};

}  // namespace sparsekv
