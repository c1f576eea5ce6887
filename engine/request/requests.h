// Checks and merges calls. A client and a server do this with the same code, and so get the same
// errors and the same bits.
#pragma once

#include <absl/functional/function_ref.h>

#include "accessor/accessor.h"
#include "engine/request/row_sums.h"
#include "sparsekv/store.h"

namespace sparsekv {

inline constexpr size_t kMaxOps = 4 * kMaxVariables;  // In one write.
// A server ignores the rest of a longer prefetch.
inline constexpr size_t kMaxPrefetchKeys = 1 << 18;

Status CheckName(std::string_view name);
// Puts the variable's name before an error's message.
Status InVariable(const Status& status, std::string_view name);
Status CheckCreate(std::string_view name, const VariableSpec& spec, const WriteOp* first_rows);
// Of a push's columns after the first.
Status CheckTallyName(std::string_view name);
Status CheckShrink(const ShrinkOptions& options);
// For a clock that has been set. `periods` are those of the variable's expiry, or 0.
Status CheckClockJump(int64_t clock, uint64_t periods, const ShrinkOptions& options);

// In the other kinds, the last of a key's values wins.
inline bool SumsRepeats(WriteKind kind) {
  return kind == WriteKind::kPush || kind == WriteKind::kAdd;
}

// Such writes are counted, so each must reach every server.
inline bool RoundsAtRandom(WriteKind kind, const VariableSpec& spec) {
  return spec.dtype != DType::kFloat32 && SumsRepeats(kind);
}

// Counts a call against kMaxRequestBytes.
class RequestSize {
 public:
  Status Add(size_t keys, size_t value_bytes_per_key);
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// What a caller may know of a variable.
struct Schema {
  const VariableSpec& spec;
  std::span<const Column> columns;
};

// A schema that owns its parts, and so can outlive the variable.
struct KnownSchema {
  explicit KnownSchema(const VariableSpec& given)
      : spec(given), columns(ColumnsOf(given)), json(ToJson(given)) {}

  Schema view() const { return {spec, columns}; }

  const VariableSpec spec;
  const std::vector<Column> columns;
  const std::string json;  // The spec, as Python reads it.
};

// Returns where each of the op's columns lies.
StatusOr<std::vector<ColumnPlace>> CheckRead(const ReadOp& op, Schema schema, RequestSize& size);

// All but what only merging shows: a sum that overflows, or a key of another server.
Status CheckWrite(const WriteOp& op, Schema schema, RequestSize& size);

// Only the values, of columns that the variable has. The error does not name the variable.
Status CheckValues(const WriteOp& op, Schema schema);

// Runs `check`, which tests these ops against the store's FindSchema. A refusal may only mean that
// another client has replaced a variable, so it then refreshes their specs and checks once more.
template <typename Op>
Status CheckWithFreshSchemas(Store& store, std::span<const Op> ops,
                             absl::FunctionRef<Status()> check) {
  const Status status = check();
  if (!absl::IsInvalidArgument(status)) return status;
  for (const Op& op : ops)
    RETURN_IF_ERROR(store.FindSchema(op.variable, Store::Lookup::kFresh).status());
  return check();
}

// A valid write, with each key once. It points into the op's arrays.
class MergedWrite {
 public:
  enum class Values : uint8_t { kMustBeFinite, kAny };

  static StatusOr<MergedWrite> From(const WriteOp& op, Schema schema, const Routes& routes,
                                    RequestSize& size, Values values = Values::kMustBeFinite);

  const KeyBatch& batch() const { return batch_; }
  // The op's columns. For a push, the weights and then the tallies that the variable keeps.
  std::span<const std::string_view> names() const { return names_; }
  std::span<const ColumnPlace> places() const { return places_; }
  Tallies tallies(size_t entry) const { return tallies_.empty() ? Tallies() : tallies_[entry]; }
  // For each entry of the batch, its value in one of those columns.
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
