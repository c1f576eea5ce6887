// The geo mode. A trainer copies the rows that it uses, with their optimizer state, to a local
// store, and trains them there. Every few steps it makes an exchange: it adds each row's change,
// divided by the number of trainers, to the servers' row, overwrites the servers' optimizer state,
// and empties the copy.
//
// Tallies cannot be merged that way, so variables with admission or a click-through accessor bypass
// the copy.
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <list>

#include "base/mutex.h"
#include "rpc/trainer/training_mode.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {
namespace {

// An estimate for a row's record header and index entry in the local store, and its CopiedRow.
constexpr size_t kOverheadBytesPerRow = 64;

// Every column of some rows.
struct WholeRows {
  WholeRows(std::string_view variable, std::shared_ptr<const KnownSchema> schema,
            std::vector<Key> keys)
      : variable(variable),
        schema(std::move(schema)),
        keys(std::move(keys)),
        found(this->keys.size()) {
    for (const Column& column : this->schema->columns)
      columns.emplace_back(this->keys.size() * column.width);
  }

  ReadOp Read() {
    ReadOp op{.variable = variable, .keys = keys, .found = found};
    for (size_t i = 0; i < columns.size(); ++i)
      op.columns.push_back(
          {schema->columns[i].name, std::as_writable_bytes(std::span(columns[i]))});
    return op;
  }
  WriteOp Write(WriteKind kind, size_t first_column, size_t end_column) const {
    WriteOp op{kind, variable, keys};
    for (size_t i = first_column; i < end_column; ++i)
      op.columns.push_back({schema->columns[i].name, std::as_bytes(std::span(columns[i]))});
    return op;
  }

  std::string variable;
  std::shared_ptr<const KnownSchema> schema;
  std::vector<Key> keys;
  std::vector<uint8_t> found;
  std::vector<std::vector<float>> columns;
};

class GeoMode final : public TrainingMode {
 public:
  GeoMode(const Context& context, std::unique_ptr<Store> local)
      : TrainingMode(context), local_(std::move(local)) {}

  Status Push(std::span<const WriteOp> all) override {
    ASSIGN_OR_RETURN(const auto split, Split(all));
    const std::span<const WriteOp> ops = split.local;
    MutexLock lock(mutex_);
    if (finished_) return NotRunning();
    RETURN_IF_ERROR(FetchMissing(ops));
    RETURN_IF_ERROR(local_->Write(ops));
    for (const WriteOp& op : ops) {
      Copy& copy = copies_.find(op.variable)->second;
      for (const Key key : op.keys) copy.rows[key].changed = true;
    }
    lock.unlock();
    return split.direct.empty() ? OkStatus()
                                : context_.member.Fail(context_.member.Write(split.direct));
  }

  Status Read(std::span<const ReadOp> all) override {
    RequestSize size;
    for (const ReadOp& op : all) {
      ASSIGN_OR_RETURN(const auto schema,
                       context_.store.FindSchema(op.variable, Store::Lookup::kCacheFirst));
      RETURN_IF_ERROR(CheckRead(op, schema->view(), size).status());
    }
    ASSIGN_OR_RETURN(const auto split, Split(all));
    if (!split.direct.empty()) RETURN_IF_ERROR(context_.store.Read(split.direct));
    const std::span<const ReadOp> ops = split.local;
    if (ops.empty()) return OkStatus();
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(FetchMissing(ops));
    RETURN_IF_ERROR(local_->Read(ops));
    for (const ReadOp& op : ops) {
      if (op.missing == Missing::kZeros || !op.found.empty()) HideMissingRows(op);
    }
    return OkStatus();
  }

  Status Step() override {
    const MutexLock lock(mutex_);
    if (++steps_ % context_.options.geo_steps != 0) return OkStatus();
    // Fetch again, in one call, the rows used since the last exchange. Most will be needed again.
    std::map<std::string, std::vector<Key>> used;
    for (const auto& [name, copy] : copies_) {
      for (const auto& [key, row] : copy.rows) {
        if (row.used) used[name].push_back(key);
      }
    }
    RETURN_IF_ERROR(Exchange());
    std::list<WholeRows> wanted;
    for (auto& [name, keys] : used)
      wanted.emplace_back(name, copies_[name].schema, std::move(keys));
    return Fetch(wanted);
  }

  Status Flush() override {
    const MutexLock lock(mutex_);
    return Exchange();
  }

  Status Finish() override {
    const MutexLock lock(mutex_);
    finished_ = true;
    return Exchange();
  }

 private:
  struct CopiedRow {
    size_t offset = 0;   // In Copy::fetched.
    bool found = false;  // The servers had a row.
    bool used = false;   // Read or pushed since it was fetched.
    bool changed = false;
  };
  // What we know about one variable's rows in local_.
  struct Copy {
    std::shared_ptr<const KnownSchema> schema;
    absl::flat_hash_map<Key, CopiedRow> rows;
    std::vector<float> fetched;  // The weights as the servers had them.
  };

  template <typename Op>
  struct SplitOps {
    std::vector<Op> local;   // For the copy.
    std::vector<Op> direct;  // For the servers.
  };

  template <typename Op>
  StatusOr<SplitOps<Op>> Split(std::span<const Op> ops) {
    SplitOps<Op> split;
    for (const Op& op : ops) {
      ASSIGN_OR_RETURN(const auto schema,
                       context_.store.FindSchema(op.variable, Store::Lookup::kCacheFirst));
      const bool direct =
          schema->spec.admission || schema->spec.accessor || schema->spec.dtype == DType::kInt8 ||
          std::ranges::any_of(op.columns, [](const auto& column) { return column.name == kAge; });
      (direct ? split.direct : split.local).push_back(op);
    }
    return split;
  }

  // Creates the variable's copy if there is none, or if the servers' spec has changed.
  StatusOr<Copy*> CopyOf(std::string_view name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ASSIGN_OR_RETURN(const auto remote,
                     context_.store.FindSchema(name, Store::Lookup::kCacheFirst));
    // The copy has only float32 columns. The servers do the rounding to half precision, and keep
    // the ages.
    VariableSpec spec = remote->spec;
    spec.dtype = DType::kFloat32;
    spec.admission.reset();
    spec.expiry.reset();
    spec.accessor.reset();
    const auto known = copies_.find(name);
    if (known != copies_.end() && known->second.schema->spec == spec) return &known->second;
    if (known != copies_.end()) {
      RETURN_IF_ERROR(Exchange());
      RETURN_IF_ERROR(local_->Drop(name));
      copies_.erase(known);
    }
    RETURN_IF_ERROR(local_->Create(name, spec, nullptr));
    return &(copies_[std::string(name)] = {std::make_shared<KnownSchema>(spec)});
  }

  template <typename Op>
  Status FetchMissing(std::span<const Op> ops) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (bytes_ > context_.options.geo_memory_bytes) RETURN_IF_ERROR(Exchange());
    std::map<std::string_view, Copy*> copies;
    for (const Op& op : ops) {
      ASSIGN_OR_RETURN(copies[op.variable], CopyOf(op.variable));
    }
    std::map<std::string_view, absl::flat_hash_set<Key>> lacking;
    for (const Op& op : ops) {
      const Copy& copy = *copies[op.variable];
      for (const Key key : op.keys) {
        if (!copy.rows.contains(key)) lacking[op.variable].insert(key);
      }
    }
    std::list<WholeRows> wanted;
    for (const auto& [name, keys] : lacking)
      wanted.emplace_back(name, copies[name]->schema, std::vector(keys.begin(), keys.end()));
    RETURN_IF_ERROR(Fetch(wanted));
    for (const Op& op : ops) {
      Copy& copy = *copies[op.variable];
      for (const Key key : op.keys) copy.rows[key].used = true;
    }
    return OkStatus();
  }

  Status Fetch(std::list<WholeRows>& wanted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (wanted.empty()) return OkStatus();
    std::vector<ReadOp> reads;
    std::vector<WriteOp> writes;
    for (WholeRows& rows : wanted) {
      reads.push_back(rows.Read());
      writes.push_back(rows.Write(WriteKind::kAssign, 0, rows.columns.size()));
    }
    RETURN_IF_ERROR(context_.store.Read(reads));
    RETURN_IF_ERROR(local_->Write(writes));
    for (const WholeRows& rows : wanted) {
      Copy& copy = copies_[rows.variable];
      const size_t dim = rows.schema->spec.dim;
      for (size_t i = 0; i < rows.keys.size(); ++i)
        copy.rows[rows.keys[i]] = {copy.fetched.size() + i * dim, rows.found[i] != 0};
      copy.fetched.insert(copy.fetched.end(), rows.columns[0].begin(), rows.columns[0].end());
      bytes_ += rows.keys.size() * (kOverheadBytesPerRow + dim * sizeof(float));
      for (const std::vector<float>& column : rows.columns) bytes_ += column.size() * sizeof(float);
    }
    return OkStatus();
  }

  // The copy has a row for every key that was read. This corrects a read's outputs for the keys
  // that have no row on the servers, and that this trainer has not pushed.
  void HideMissingRows(const ReadOp& op) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Copy& copy = copies_.find(op.variable)->second;
    for (size_t i = 0; i < op.keys.size(); ++i) {
      if (const CopiedRow& row = copy.rows[op.keys[i]]; row.found || row.changed) continue;
      if (!op.found.empty()) op.found[i] = 0;
      for (const ColumnOut& column : op.columns) {
        const size_t bytes = column.bytes.size() / op.keys.size();
        if (op.missing == Missing::kZeros) std::memset(&column.bytes[i * bytes], 0, bytes);
      }
    }
  }

  // Returns the changed rows. Their "weights" hold the change divided by the number of trainers.
  StatusOr<WholeRows> ChangesTo(const std::string& name, Copy& copy)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<Key> keys;
    for (const auto& [key, row] : copy.rows) {
      if (row.changed) keys.push_back(key);
    }
    WholeRows rows(name, copy.schema, std::move(keys));
    RETURN_IF_ERROR(local_->Read(std::array{rows.Read()}));
    const auto trainers = static_cast<float>(*context_.options.world_size);
    float* weight = rows.columns[0].data();
    for (const Key key : rows.keys) {
      const float* before = &copy.fetched[copy.rows[key].offset];
      for (size_t i = 0; i < copy.schema->spec.dim; ++i, ++weight)
        *weight = (*weight - before[i]) / trainers;
    }
    return rows;
  }

  // The weights of the changed rows as they were fetched. It skips keys that had no row on the
  // servers.
  static WholeRows FetchedWeights(const std::string& name, const Copy& copy) {
    WholeRows rows(name, copy.schema, {});
    const size_t dim = copy.schema->spec.dim;
    for (const auto& [key, row] : copy.rows) {
      if (!row.changed || !row.found) continue;
      rows.keys.push_back(key);
      const float* start = &copy.fetched[row.offset];
      rows.columns[0].insert(rows.columns[0].end(), start, start + dim);
    }
    return rows;
  }

  Status Exchange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return context_.member.Fail(SendAndDrop());
  }

  Status SendAndDrop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::list<WholeRows> changes;
    std::vector<WriteOp> writes;
    for (auto& [name, copy] : copies_) {
      ASSIGN_OR_RETURN(WholeRows changed, ChangesTo(name, copy));
      if (changed.keys.empty()) continue;
      // A shrink may have dropped a row since we fetched it. Restore such rows first, or the change
      // would be added to the initial value.
      if (!copy.schema->spec.shape)
        writes.push_back(
            changes.emplace_back(FetchedWeights(name, copy)).Write(WriteKind::kInsert, 0, 1));
      const WholeRows& rows = changes.emplace_back(std::move(changed));
      writes.push_back(rows.Write(WriteKind::kAdd, 0, 1));
      if (rows.columns.size() > 1)
        writes.push_back(rows.Write(WriteKind::kAssign, 1, rows.columns.size()));
    }
    if (!writes.empty()) RETURN_IF_ERROR(context_.member.Write(writes));
    bytes_ = 0;
    for (auto& [name, copy] : copies_) {
      std::vector<Key> keys;
      for (const auto& [key, row] : copy.rows) keys.push_back(key);
      copy = {copy.schema};
      // Keep the variable, since its optimizer needs the step count. A dense variable's rows cannot
      // be erased, and the next fetch overwrites them.
      if (!copy.schema->spec.shape) RETURN_IF_ERROR(SparseVariable(*local_, name).Erase(keys));
    }
    return OkStatus();
  }

  Mutex mutex_;  // It is held during calls to the servers too.
  const std::unique_ptr<Store> local_ ABSL_PT_GUARDED_BY(mutex_);
  std::map<std::string, Copy, std::less<>> copies_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t steps_ ABSL_GUARDED_BY(mutex_) = 0;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

StatusOr<std::unique_ptr<TrainingMode>> NewGeoMode(const TrainingMode::Context& context) {
  ASSIGN_OR_RETURN(auto local, LargeScaleKV::Open({}));
  return std::make_unique<GeoMode>(context, std::move(local));
}

}  // namespace sparsekv
