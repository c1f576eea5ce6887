// The convenience calls of Store, SparseVariable and DenseVariable. They are built on Store's
// virtual methods, so every kind of store shares them.
#include "sparsekv/store.h"

#include <algorithm>

#include "accessor/dense.h"
#include "base/status.h"

namespace sparsekv {
namespace {

Status WriteOne(Store& store, const WriteOp& op) { return store.Write({&op, 1}); }
Status ReadOne(Store& store, const ReadOp& op) { return store.Read({&op, 1}); }

std::vector<ColumnIn> Weights(std::span<const float> values) {
  return {{kWeights, std::as_bytes(values)}};
}

// Calls `use` with a dense array as rows: the keys of its blocks, and its values padded to whole
// blocks. Padding needs a copy. If `array` is writable, the copy is written back afterwards.
template <typename Float, typename Use>
Status WithBlocks(std::string_view name, const Shape& shape, std::span<Float> array,
                  const Use& use) {
  const DenseBlocks blocks(shape);
  if (array.size() != blocks.elements || array.size() > kMaxDenseElements) {
    return InvalidArgument("variable \"{}\": got {} values for a shape of {}; the limit is {}",
                           name, array.size(), blocks.elements, kMaxDenseElements);
  }
  if (array.size() == blocks.padded_elements()) return use(blocks.KeysOf(name), array);
  std::vector<float> padded;
  padded.reserve(blocks.padded_elements());
  padded.assign(array.begin(), array.end());
  padded.resize(blocks.padded_elements());
  RETURN_IF_ERROR(use(blocks.KeysOf(name), std::span<Float>(padded)));
  if constexpr (!std::is_const_v<Float>) std::copy_n(padded.begin(), array.size(), array.begin());
  return OkStatus();
}

StatusOr<SaveResult> Finish(StatusOr<Store::PendingSave> save) {
  return save.ok() ? save->get() : save.status();
}

}  // namespace

Status SparseVariable::Pull(std::span<const Key> keys, std::span<float> rows,
                            Missing missing) const {
  return ReadOne(*store_, {name_, keys, {{kWeights, std::as_writable_bytes(rows)}}, missing});
}

Status SparseVariable::Push(std::span<const Key> keys, std::span<const float> gradients,
                            std::optional<double> lr) const {
  return WriteOne(*store_, {WriteKind::kPush, name_, keys, Weights(gradients), lr});
}

Status SparseVariable::Add(std::span<const Key> keys, std::span<const float> deltas) const {
  return WriteOne(*store_, {WriteKind::kAdd, name_, keys, Weights(deltas)});
}

Status SparseVariable::Assign(std::span<const Key> keys, std::span<const float> rows) const {
  return WriteOne(*store_, {WriteKind::kAssign, name_, keys, Weights(rows)});
}

Status SparseVariable::Erase(std::span<const Key> keys) const {
  return WriteOne(*store_, {WriteKind::kErase, name_, keys});
}

Status SparseVariable::Contains(std::span<const Key> keys, std::span<uint8_t> found) const {
  if (found.size() != keys.size()) {
    return InvalidArgument("variable \"{}\": got room for {} answers, and {} keys", name_,
                           found.size(), keys.size());
  }
  return ReadOne(*store_, {.variable = name_, .keys = keys, .found = found});
}

Status SparseVariable::Prefetch(std::span<const Key> keys) const {
  return store_->Prefetch(name_, keys);
}

Status SparseVariable::Scan(
    const std::function<Status(std::span<const Key>, std::span<const float>)>& visit) const {
  const std::string weights(kWeights);
  for (ScanCursor cursor; !cursor.done;) {
    ASSIGN_OR_RETURN(const ScanBatch batch, store_->Scan(name_, {&weights, 1}, cursor));
    if (!batch.keys.empty()) RETURN_IF_ERROR(visit(batch.keys, SpanOf<float>(batch.columns[0])));
  }
  return OkStatus();
}

StatusOr<uint64_t> SparseVariable::Size() const { return store_->Size(name_); }

StatusOr<uint64_t> SparseVariable::Shrink(const ShrinkOptions& options) const {
  return store_->Shrink(name_, options);
}

Status DenseVariable::Pull(std::span<float> value) const {
  return WithBlocks(name_, shape_, value, [&](std::span<const Key> keys, std::span<float> rows) {
    return ReadOne(*store_, {.variable = name_,
                             .keys = keys,
                             .columns = {{kWeights, std::as_writable_bytes(rows)}},
                             .shape = &shape_});
  });
}

Status DenseVariable::Write(WriteKind kind, std::span<const float> values,
                            std::optional<double> lr) const {
  return WithBlocks(name_, shape_, values, [&](std::span<const Key> keys, auto rows) {
    return WriteOne(*store_, {kind, name_, keys, Weights(rows), lr, &shape_});
  });
}

Status DenseVariable::Push(std::span<const float> gradient, std::optional<double> lr) const {
  return Write(WriteKind::kPush, gradient, lr);
}

Status DenseVariable::Add(std::span<const float> delta) const {
  return Write(WriteKind::kAdd, delta, std::nullopt);
}

Status DenseVariable::Assign(std::span<const float> value) const {
  return Write(WriteKind::kAssign, value, std::nullopt);
}

StatusOr<SparseVariable> Store::CreateSparse(std::string_view name, const VariableSpec& spec) {
  if (spec.shape) return InvalidArgument("variable \"{}\": a sparse variable has no shape", name);
  RETURN_IF_ERROR(Create(name, spec, nullptr));
  return SparseVariable(*this, std::string(name));
}

StatusOr<DenseVariable> Store::CreateDense(std::string_view name, const Shape& shape,
                                           std::span<const float> value,
                                           const Optimizer& optimizer) {
  RETURN_IF_ERROR(WithBlocks(name, shape, value, [&](std::span<const Key> keys, auto rows) {
    const WriteOp first{WriteKind::kAssign, name, keys, Weights(rows)};
    return Create(name, DenseSpec(shape, optimizer), &first);
  }));
  return DenseVariable(*this, std::string(name), shape);
}

StatusOr<SparseVariable> Store::Sparse(std::string_view name) {
  ASSIGN_OR_RETURN(const VariableSpec spec, Spec(name));
  if (spec.shape) return InvalidArgument("variable \"{}\" is dense", name);
  return SparseVariable(*this, std::string(name));
}

StatusOr<DenseVariable> Store::Dense(std::string_view name) {
  ASSIGN_OR_RETURN(const VariableSpec spec, Spec(name));
  if (!spec.shape) return InvalidArgument("variable \"{}\" is sparse", name);
  return DenseVariable(*this, std::string(name), *spec.shape);
}

StatusOr<VariableSpec> Store::Spec(std::string_view name) {
  ASSIGN_OR_RETURN(const StoreStats stats, Stats(name));
  return stats.variables.front().spec;
}

StatusOr<uint64_t> Store::Size(std::string_view name) {
  ASSIGN_OR_RETURN(const StoreStats stats, Stats(name));
  return stats.variables.front().rows;
}

StatusOr<SaveResult> Store::Save(std::string_view name, const std::string& directory,
                                 const SaveOptions& options) {
  return Finish(StartSave(name, directory, options));
}

StatusOr<SaveResult> Store::SaveAll(const std::string& directory, const SaveOptions& options) {
  return Finish(StartSave(std::nullopt, directory, options));
}

Status Store::Load(std::string_view name, const std::string& directory,
                   const LoadOptions& options) {
  return LoadSave(name, directory, options).status();
}

StatusOr<std::optional<std::string>> Store::LoadAll(const std::string& directory,
                                                    const LoadOptions& options) {
  return LoadSave(std::nullopt, directory, options);
}

Key HashText(std::string_view text) { return HashBytes(AsBytes(text)); }

}  // namespace sparsekv
