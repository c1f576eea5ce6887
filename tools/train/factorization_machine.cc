#include "tools/train/factorization_machine.h"

#include <array>
#include <cmath>
#include <numbers>

#include "accessor/dense.h"
#include "accessor/layout.h"
#include "accessor/vectors.h"

namespace sparsekv {
namespace {

constexpr double kDefaultRate = 0.1;
constexpr double kFirstAccumulator = 0.1;

// Whether the store has the variable. It is an error if its dim or kind does not fit the model.
StatusOr<bool> HasVariable(Store& store, std::string_view name, uint32_t dim, bool dense) {
  const StatusOr<VariableSpec> spec = store.Spec(name);
  if (absl::IsNotFound(spec.status())) return false;
  RETURN_IF_ERROR(spec.status());
  if (spec->dim == dim && spec->shape.has_value() == dense) return true;
  return InvalidArgument(
      "the store's variable \"{}\" has the spec {}, and this --model and --dim need a {} one of "
      "dim {}",
      name, ToJson(*spec), dense ? "dense" : "sparse", dim);
}

// The learning rate of the default optimizer, Adagrad, which the bias always uses. --lr sets it
// unless --optimizer is given too.
double AdagradRate(const TableOptions& table) {
  return table.optimizer.empty() ? table.lr.value_or(kDefaultRate) : kDefaultRate;
}

Status Reconfigure(Store& store, std::string_view name, TableOptions table) {
  ASSIGN_OR_RETURN(const VariableSpec spec, store.Spec(name));
  // Without --optimizer, --lr is sent with each push and does not change the stored spec.
  if (table.optimizer.empty()) table.lr.reset();
  ASSIGN_OR_RETURN(const VariableSpec wanted, table.ApplyTo(spec));
  if (wanted == spec) return OkStatus();
  if (wanted.dtype != spec.dtype || wanted.accessor != spec.accessor) {
    return InvalidArgument(
        "the store's variable \"{}\" has the spec {}, whose dtype and accessor cannot change", name,
        ToJson(spec));
  }
  return store.Configure(name, {wanted.optimizer, wanted.admission, wanted.expiry});
}

}  // namespace

Status FactorizationMachine::Prepare(Store& store, uint32_t factors, const TableOptions& table,
                                     uint64_t seed) {
  const Adagrad optimizer{.lr = AdagradRate(table), .initial_accumulator_value = kFirstAccumulator};
  ASSIGN_OR_RETURN(const bool has_features, HasVariable(store, kFeatures, 1 + factors, false));
  if (has_features) {
    RETURN_IF_ERROR(Reconfigure(store, kFeatures, table));
  } else {
    ASSIGN_OR_RETURN(const VariableSpec spec,
                     table.ApplyTo({1 + factors, optimizer, Uniform{-0.01, 0.01}, seed}));
    RETURN_IF_ERROR(store.CreateSparse(kFeatures, spec).status());
  }
  ASSIGN_OR_RETURN(const bool has_bias, HasVariable(store, kBias, 1, true));
  if (!has_bias)
    RETURN_IF_ERROR(store.CreateDense(kBias, {1}, std::array{0.0F}, optimizer).status());
  return OkStatus();
}

StatusOr<FactorizationMachine> FactorizationMachine::Open(Store& store, const TableOptions& table,
                                                          RareIds rare) {
  ASSIGN_OR_RETURN(const VariableSpec spec, store.Spec(kFeatures));
  if (rare.threshold > 0 && !spec.accessor && MinCountOf(spec) == nullptr)
    return InvalidArgument("--rare-below needs rows that count: give --accessor, or --min-count 1");
  return FactorizationMachine(store, spec, table, rare);
}

FactorizationMachine::FactorizationMachine(Store& store, const VariableSpec& spec,
                                           const TableOptions& table, RareIds rare)
    : store_(&store),
      factors_(spec.dim - 1),
      counts_clicks_(spec.accessor.has_value()),
      lr_(table.lr),
      bias_lr_(AdagradRate(table)),
      rare_(rare),
      plan_(store) {}

float FactorizationMachine::WeightOf(const Example& example, size_t first) const {
  if (rare_.threshold == 0) return 1;
  const auto [begin, end] = rare_.watched_only
                                ? example.watched
                                : std::pair<uint32_t, uint32_t>(0, example.features.size());
  double fewest = rare_.threshold;
  for (size_t i = begin; i < end; ++i) fewest = std::min(fewest, shows_[first + i]);
  return static_cast<float>(
      std::log(std::numbers::e + rare_.ratio * (rare_.threshold - fewest) / rare_.threshold));
}

StatusOr<std::span<const float>> FactorizationMachine::Predict(std::span<const Example> batch) {
  keys_.clear();
  for (const Example& example : batch)
    keys_.insert(keys_.end(), example.features.begin(), example.features.end());
  rows_.resize(keys_.size() * (1 + factors_));
  const Key bias_key = FirstBlockKey(kBias);
  float bias = 0;
  RETURN_IF_ERROR(plan_.Pull(std::array{StepPlan::Lookup{kFeatures, keys_, rows_},
                                        StepPlan::Lookup{kBias, {&bias_key, 1}, {&bias, 1}}}));
  if (rare_.threshold > 0) {
    shows_.resize(keys_.size());
    const ColumnOut shows{counts_clicks_ ? kShow : kCount,
                          std::as_writable_bytes(std::span(shows_))};
    RETURN_IF_ERROR(store_->Read(std::array{ReadOp{kFeatures, keys_, {shows}}}));
  }

  logits_.assign(batch.size(), bias);
  factor_sums_.assign(batch.size() * factors_, 0);
  float* row = rows_.data();
  for (size_t i = 0; i < batch.size(); ++i) {
    float* sums = factor_sums_.data() + i * factors_;
    for (size_t feature = 0; feature < batch[i].features.size(); ++feature, row += 1 + factors_) {
      // Scale the row in place, so that here and in Update it is the feature's whole effect.
      if (const float value = batch[i].value(feature); value != 1)
        Combine(value, row, 0, row, {row, 1 + factors_});
      // Add the feature's own weight, and its interactions with all earlier features.
      logits_[i] += row[0] + Dot(sums, row + 1, factors_);
      AddTo(sums, row + 1, factors_);
    }
    if (!std::isfinite(logits_[i]))
      return InvalidArgument("the model has diverged; try a lower --lr");
  }
  return std::span<const float>(logits_);
}

Status FactorizationMachine::Update(std::span<const Example> batch) {
  // Overwrite each row in `rows_` with its gradient.
  float bias_gradient = 0;
  float* row = rows_.data();
  for (size_t i = 0; i < batch.size(); ++i) {
    const float error = WeightOf(batch[i], (row - rows_.data()) / (1 + factors_)) *
                        (1 / (1 + std::exp(-logits_[i])) - (batch[i].positive ? 1.0F : 0.0F));
    const float* sums = factor_sums_.data() + i * factors_;
    bias_gradient += error;
    for (size_t feature = 0; feature < batch[i].features.size(); ++feature, row += 1 + factors_) {
      const float slope = error * batch[i].value(feature);
      row[0] = slope;
      // The factors' gradient is slope * (sums - factors). Subtracting first makes it exactly 0 for
      // an example with one feature.
      Combine(1, sums, -1, row + 1, {row + 1, factors_});
      Combine(slope, row + 1, 0, sums, {row + 1, factors_});
    }
  }
  if (counts_clicks_) {
    clicks_.clear();
    for (const Example& example : batch)
      clicks_.insert(clicks_.end(), example.features.size(), example.positive ? 1 : 0);
  }
  return plan_.Push(std::array{StepPlan::Gradient{.values = rows_, .lr = lr_, .clicks = clicks_},
                               StepPlan::Gradient{{&bias_gradient, 1}, bias_lr_}});
}

}  // namespace sparsekv
