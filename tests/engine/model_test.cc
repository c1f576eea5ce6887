// Random calls on a store and on a plain map, which must agree bit for bit.
#include "accessor/accessor.h"
#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

struct ModelVariable {
  Accessor accessor;
  uint64_t steps = 0;
  std::map<Key, Floats> rows;

  uint32_t dim() const { return accessor.spec().dim; }
  Floats FirstValue(Key key) const {
    Floats row(accessor.payload_bytes() / sizeof(float));
    accessor.Initialize(key, reinterpret_cast<std::byte*>(row.data()));
    return row;
  }
  Floats& RowFor(Key key) { return rows.try_emplace(key, FirstValue(key)).first->second; }
  void SetWeights(Key key, const float* weights) {
    std::copy_n(weights, dim(), (rows[key] = FirstValue(key)).begin());
  }
};

using ModelVariables = std::map<std::string, ModelVariable>;

StoreImage ImageOf(const ModelVariables& variables) {
  StoreImage image;
  for (const auto& [name, variable] : variables) {
    image[name] = {variable.accessor.spec(), variable.steps};
    for (const auto& [key, row] : variable.rows) image[name].rows[key] = AsRow(row);
  }
  return image;
}

class Model : public StoreTest {
 protected:
  void Step() {
    name_ = std::string(1, static_cast<char>('a' + Below(3)));
    if (!variables_.contains(name_)) return CreateVariable();
    const size_t dice = Below(1000);
    if (dice < 300) return PushOrAdd(WriteKind::kPush);
    if (dice < 380) return PushOrAdd(WriteKind::kAdd);
    if (dice < 500) return Assign();
    if (dice < 620) return Erase();
    if (dice < 900) return Read();
    if (dice < 940) return Must(store().Prefetch(name_, RandomKeys()));
    if (dice < 960) return Compare();
    if (dice < 982) return Save();
    if (dice < 988) return Load();
    if (dice < 994) return Configure();
    if (dice < 997) return deployment_.Restart();
    Must(store().Drop(name_));
    variables_.erase(name_);
  }

  void Compare() { ASSERT_EQ(Image(store()), ImageOf(variables_)); }

  std::mt19937_64 random_{Seed()};
  size_t increments_ = 0;

 private:
  size_t Below(size_t limit) { return random_() % limit; }
  ModelVariable& variable() { return variables_.at(name_); }

  Keys RandomKeys() {
    Keys keys(Below(Below(10) == 0 ? 300 : 30));
    for (Key& key : keys) key = Below(1 + Below(600)) - 3;
    return keys;
  }

  Optimizer RandomOptimizer() {
    const double lr = 0.01 * static_cast<double>(1 + Below(10));
    return std::array<Optimizer, 4>{SGD{lr}, Adagrad{lr, 0.01, lr}, RowwiseAdagrad{lr},
                                    Adam{lr}}[Below(4)];
  }

  void CreateVariable() {
    const std::array<Initializer, 4> initializers{Constant{1}, Uniform{}, Normal{},
                                                  TruncatedNormal{}};
    const VariableSpec spec{static_cast<uint32_t>(1 + Below(20)), RandomOptimizer(),
                            initializers[Below(4)], random_()};
    Create(name_, spec);
    variables_.emplace(name_, ModelVariable{Accessor(spec, StoredSeed(spec, name_))});
  }

  void PushOrAdd(WriteKind kind) {
    const Keys keys = RandomKeys();
    const size_t dim = variable().dim();
    const Floats values = RandomFloats(random_, keys.size() * dim);
    const bool push = kind == WriteKind::kPush;
    const auto lr =
        push && Below(4) == 0 ? std::optional(0.1 * static_cast<double>(Below(3))) : std::nullopt;
    Must(store().Write(std::array{
        WriteOp{kind, name_, keys, {{kWeights, std::as_bytes(std::span(values))}}, lr}}));

    std::map<Key, Floats> sums;
    for (size_t i = 0; i < keys.size(); ++i) {
      Floats& sum = sums.try_emplace(keys[i], dim, 0).first->second;
      for (size_t j = 0; j < dim; ++j) sum[j] += values[i * dim + j];
    }
    variable().steps += push ? 1 : 0;
    const Rule& rule = variable().accessor.rule();
    for (const auto& [key, sum] : sums) {
      float* row = variable().RowFor(key).data();
      const float* gradient = sum.data();
      if (push) rule.kernel(rule.coefficients(variable().steps, lr), dim, &row, &gradient, 1);
      for (size_t j = 0; !push && j < dim; ++j) row[j] += sum[j];
    }
  }

  std::pair<const Column*, size_t> RandomColumn() {
    const auto columns = variable().accessor.columns();
    const Column& column = columns[Below(columns.size())];
    return {&column, Must(FindColumn(columns, column.name)).offset / sizeof(float)};
  }

  void Assign() {
    const Keys keys = RandomKeys();
    const auto [column, offset] = RandomColumn();
    Floats values = RandomFloats(random_, keys.size() * column->width);
    for (float& value : values) value = std::abs(value);
    Must(store().Write(std::array{WriteOp{
        WriteKind::kAssign, name_, keys, {{column->name, std::as_bytes(std::span(values))}}}}));
    for (size_t i = 0; i < keys.size(); ++i) {
      if (offset == 0) variable().rows.erase(keys[i]);
      std::copy_n(&values[i * column->width], column->width, &variable().RowFor(keys[i])[offset]);
    }
  }

  void Erase() {
    const Keys keys = RandomKeys();
    Must(SparseVariable(store(), name_).Erase(keys));
    for (const Key key : keys) variable().rows.erase(key);
  }

  void Read() {
    const Keys keys = RandomKeys();
    const auto [column, offset] = RandomColumn();
    const Missing missing = Below(2) == 0 ? Missing::kInit : Missing::kZeros;
    Floats values(keys.size() * column->width);
    std::vector<uint8_t> found(keys.size());
    Must(store().Read(std::array{ReadOp{name_,
                                        keys,
                                        {{column->name, std::as_writable_bytes(std::span(values))}},
                                        missing,
                                        found}}));
    for (size_t i = 0; i < keys.size(); ++i) {
      const bool present = variable().rows.contains(keys[i]);
      Floats row = present ? variable().rows[keys[i]] : variable().FirstValue(keys[i]);
      if (!present && missing == Missing::kZeros) row.assign(row.size(), 0);
      ASSERT_EQ(found[i] != 0, present);
      ASSERT_EQ(AsRow({&values[i * column->width], column->width}),
                AsRow({&row[offset], column->width}))
          << keys[i];
    }
  }

  void Save() {
    const SaveOptions options{.incremental = Below(4) != 0};
    const bool all = Below(2) == 0;
    const SaveResult result =
        Must(all ? store().SaveAll(save_, options) : store().Save(name_, save_, options));
    if (options.incremental) increments_ += (all ? variables_.size() : 1) - result.fallbacks.size();
    if (all) saved_ = variables_;
    saved_.insert_or_assign(name_, variable());
    ASSERT_EQ(ImageOfSave(save_), ImageOf(saved_));
  }

  void Load() {
    if (saved_.empty()) return;
    const auto& [source, saved] =
        *std::next(saved_.begin(), static_cast<ptrdiff_t>(Below(saved_.size())));
    const bool weights_only = saved.dim() == variable().dim() && Below(2) == 0;
    Must(store().Load(name_, save_, {source, weights_only}));
    variable() = weights_only ? WithWeightsOf(saved, variable().accessor) : saved;
  }

  void Configure() {
    VariableSpec spec = variable().accessor.spec();
    const size_t old_rule = spec.optimizer.index();
    spec.optimizer = RandomOptimizer();
    Must(store().Configure(name_, {spec.optimizer}));
    variable().accessor = Accessor(spec, variable().accessor.stored_seed());
    if (spec.optimizer.index() != old_rule)
      variable() = WithWeightsOf(variable(), variable().accessor);
  }

  static ModelVariable WithWeightsOf(const ModelVariable& source, const Accessor& accessor) {
    ModelVariable result{accessor};
    for (const auto& [key, row] : source.rows) result.SetWeights(key, row.data());
    return result;
  }

  std::string name_;
  ModelVariables variables_;
  ModelVariables saved_;
};

ON_EVERY_TOPOLOGY(Model);

TEST_P(Model, AgreesWithAPlainMap) {
  for (size_t step = 0; step < Rounds(4000, 60'000) && !HasFailure(); ++step) {
    SCOPED_TRACE(fmt::format("seed {}, step {}", Seed(), step));
    Step();
  }
  Compare();
  EXPECT_GT(increments_, 10);
}

}  // namespace
}  // namespace sparsekv
