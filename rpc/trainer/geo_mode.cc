// A trainer copies the rows that it uses, with their optimizer state, and trains the copy. An
// exchange adds its share of each row's change on the servers, and leaves its state there, so that
// the copy can then be dropped. Counts cannot be kept that way, so the variables that have them
// bypass the copy.
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <list>

#include "base/mutex.h"
#include "rpc/trainer/training_mode.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {
namespace {

// Of the local store's record and index, and of a Place.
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

class GeoMode final : public PushPolicy {
 public:
  GeoMode(const Context& context, std::unique_ptr<Store> local)
      : PushPolicy(context), local_(std::move(local)) {}

  Status Push(std::span<const WriteOp> all) override {
    ASSIGN_OR_RETURN(const auto parted, Part(all));
    const std::span<const WriteOp> ops = parted.local;
    MutexLock lock(mutex_);
    if (finished_) return NotRunning();
    RETURN_IF_ERROR(Use(ops));
    RETURN_IF_ERROR(local_->Write(ops));
    for (const WriteOp& op : ops) {
      Copy& copy = copies_.find(op.variable)->second;
      for (const Key key : op.keys) copy.places[key].changed = true;
    }
    lock.unlock();
    return parted.direct.empty() ? OkStatus()
                                 : context_.member.Fail(context_.member.Write(parted.direct));
  }

  Status Read(std::span<const ReadOp> all) override {
    RequestSize size;
    for (const ReadOp& op : all) {
      ASSIGN_OR_RETURN(const auto schema,
                       context_.store.FindSchema(op.variable, Store::Lookup::kCacheFirst));
      RETURN_IF_ERROR(CheckRead(op, schema->view(), size).status());
    }
    ASSIGN_OR_RETURN(const auto parted, Part(all));
    if (!parted.direct.empty()) RETURN_IF_ERROR(context_.store.Read(parted.direct));
    const std::span<const ReadOp> ops = parted.local;
    if (ops.empty()) return OkStatus();
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(Use(ops));
    RETURN_IF_ERROR(local_->Read(ops));
    for (const ReadOp& op : ops) {
      if (op.missing == Missing::kZeros || !op.found.empty()) HideFirstValues(op);
    }
    return OkStatus();
  }

  Status Step() override {
    const MutexLock lock(mutex_);
    if (++steps_ % context_.options.geo_steps != 0) return OkStatus();
    // What this round used, the next will mostly want.
    std::map<std::string, std::vector<Key>> used;
    for (const auto& [name, copy] : copies_) {
      for (const auto& [key, place] : copy.places) {
        if (place.used) used[name].push_back(key);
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
  struct Place {
    size_t offset = 0;   // In Copy::fetched.
    bool found = false;  // The servers had a row.
    bool used = false;
    bool changed = false;
  };
  struct Copy {
    std::shared_ptr<const KnownSchema> schema;
    absl::flat_hash_map<Key, Place> places;
    std::vector<float> fetched;  // The weights as the servers had them.
  };

  template <typename Op>
  struct Parted {
    std::vector<Op> local;
    std::vector<Op> direct;
  };

  template <typename Op>
  StatusOr<Parted<Op>> Part(std::span<const Op> ops) {
    Parted<Op> parted;
    for (const Op& op : ops) {
      ASSIGN_OR_RETURN(const auto schema,
                       context_.store.FindSchema(op.variable, Store::Lookup::kCacheFirst));
      const bool direct =
          schema->spec.admission || schema->spec.accessor ||
          std::ranges::any_of(op.columns, [](const auto& column) { return column.name == kAge; });
      (direct ? parted.direct : parted.local).push_back(op);
    }
    return parted;
  }

  StatusOr<Copy*> CopyOf(std::string_view name) {
    ASSIGN_OR_RETURN(const auto remote,
                     context_.store.FindSchema(name, Store::Lookup::kCacheFirst));
    // Rounding and ages are the servers' work, and the copy has float32 columns only.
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
  Status Use(std::span<const Op> ops) {
    if (bytes_ > context_.options.geo_memory_bytes) RETURN_IF_ERROR(Exchange());
    std::map<std::string_view, Copy*> copies;
    for (const Op& op : ops) {
      ASSIGN_OR_RETURN(copies[op.variable], CopyOf(op.variable));
    }
    std::map<std::string_view, absl::flat_hash_set<Key>> lacking;
    for (const Op& op : ops) {
      const Copy& copy = *copies[op.variable];
      for (const Key key : op.keys) {
        if (!copy.places.contains(key)) lacking[op.variable].insert(key);
      }
    }
    std::list<WholeRows> wanted;
    for (const auto& [name, keys] : lacking)
      wanted.emplace_back(name, copies[name]->schema, std::vector(keys.begin(), keys.end()));
    RETURN_IF_ERROR(Fetch(wanted));
    for (const Op& op : ops) {
      Copy& copy = *copies[op.variable];
      for (const Key key : op.keys) copy.places[key].used = true;
    }
    return OkStatus();
  }

  Status Fetch(std::list<WholeRows>& wanted) {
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
        copy.places[rows.keys[i]] = {copy.fetched.size() + i * dim, rows.found[i] != 0};
      copy.fetched.insert(copy.fetched.end(), rows.columns[0].begin(), rows.columns[0].end());
      bytes_ += rows.keys.size() * (kOverheadBytesPerRow + dim * sizeof(float));
      for (const std::vector<float>& column : rows.columns) bytes_ += column.size() * sizeof(float);
    }
    return OkStatus();
  }

  // The copy has a row for every key that was read, whether or not the servers do.
  void HideFirstValues(const ReadOp& op) {
    Copy& copy = copies_.find(op.variable)->second;
    for (size_t i = 0; i < op.keys.size(); ++i) {
      if (const Place& place = copy.places[op.keys[i]]; place.found || place.changed) continue;
      if (!op.found.empty()) op.found[i] = 0;
      for (const ColumnOut& column : op.columns) {
        const size_t bytes = column.bytes.size() / op.keys.size();
        if (op.missing == Missing::kZeros) std::memset(&column.bytes[i * bytes], 0, bytes);
      }
    }
  }

  // Its "weights" are this trainer's share of each change.
  StatusOr<WholeRows> ChangesTo(const std::string& name, Copy& copy) {
    std::vector<Key> keys;
    for (const auto& [key, place] : copy.places) {
      if (place.changed) keys.push_back(key);
    }
    WholeRows rows(name, copy.schema, std::move(keys));
    RETURN_IF_ERROR(local_->Read(std::array{rows.Read()}));
    const auto trainers = static_cast<float>(*context_.options.world_size);
    float* weight = rows.columns[0].data();
    for (const Key key : rows.keys) {
      const float* before = &copy.fetched[copy.places[key].offset];
      for (size_t i = 0; i < copy.schema->spec.dim; ++i, ++weight)
        *weight = (*weight - before[i]) / trainers;
    }
    return rows;
  }

  // The weights that the changed rows had on the servers, for those that had a row there.
  static WholeRows StartsOf(const std::string& name, const Copy& copy) {
    WholeRows rows(name, copy.schema, {});
    const size_t dim = copy.schema->spec.dim;
    for (const auto& [key, place] : copy.places) {
      if (!place.changed || !place.found) continue;
      rows.keys.push_back(key);
      const float* start = &copy.fetched[place.offset];
      rows.columns[0].insert(rows.columns[0].end(), start, start + dim);
    }
    return rows;
  }

  Status Exchange() { return context_.member.Fail(SendAndDrop()); }

  Status SendAndDrop() {
    std::list<WholeRows> changes;
    std::vector<WriteOp> writes;
    for (auto& [name, copy] : copies_) {
      ASSIGN_OR_RETURN(WholeRows changed, ChangesTo(name, copy));
      if (changed.keys.empty()) continue;
      // A shrink may have dropped a row since, and its change must not be added to a first value.
      if (!copy.schema->spec.shape)
        writes.push_back(
            changes.emplace_back(StartsOf(name, copy)).Write(WriteKind::kInsert, 0, 1));
      const WholeRows& rows = changes.emplace_back(std::move(changed));
      writes.push_back(rows.Write(WriteKind::kAdd, 0, 1));
      if (rows.columns.size() > 1)
        writes.push_back(rows.Write(WriteKind::kAssign, 1, rows.columns.size()));
    }
    if (!writes.empty()) RETURN_IF_ERROR(context_.member.Write(writes));
    bytes_ = 0;
    for (auto& [name, copy] : copies_) {
      std::vector<Key> keys;
      for (const auto& [key, place] : copy.places) keys.push_back(key);
      copy = {copy.schema};
      // The variable itself stays, for its step count. A dense one's rows cannot be erased.
      if (!copy.schema->spec.shape) RETURN_IF_ERROR(SparseVariable(*local_, name).Erase(keys));
    }
    return OkStatus();
  }

  Mutex mutex_;  // Guards the rest, and is held through calls to the servers.
  const std::unique_ptr<Store> local_;
  std::map<std::string, Copy, std::less<>> copies_;
  size_t bytes_ = 0;
  uint64_t steps_ = 0;
  bool finished_ = false;
};

}  // namespace

StatusOr<std::unique_ptr<PushPolicy>> NewGeoMode(const PushPolicy::Context& context) {
  ASSIGN_OR_RETURN(auto local, LargeScaleKV::Open({}));
  return std::make_unique<GeoMode>(context, std::move(local));
}

}  // namespace sparsekv
