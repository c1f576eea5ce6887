// Random calls on a store and on a plain map, which must agree bit for bit.
#include "tests/support/model.h"

#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

using Keep = RowConverter::Keep;
using ModelVariables = std::map<std::string, ModelVariable>;

StoreImage ImageOf(const ModelVariables& variables) {
  StoreImage image;
  for (const auto& [name, variable] : variables) image[name] = variable.Image();
  return image;
}

class Model : public StoreTest {
 protected:
  void MakeRandomCall() {
    name_ = std::string(1, static_cast<char>('a' + Below(3)));
    if (!variables_.contains(name_)) return CreateVariable();
    const size_t dice = Below(1000);
    if (dice < 400) return PushOrAdd(WriteKind::kPush);
    if (dice < 450) return PushOrAdd(WriteKind::kAdd);
    if (dice < 530) return Assign();
    if (dice < 610) return Write({WriteKind::kErase, name_, RandomKeys()});
    if (dice < 840) return Read();
    if (dice < 870) return Must(store().Prefetch(name_, RandomKeys()));
    if (dice < 905) return Shrink();
    if (dice < 925) return Compare();
    if (dice < 950) return Save();
    if (dice < 965) return Export();
    if (dice < 975) return Load();
    if (dice < 987) return Configure();
    if (dice < 992) return deployment_.Restart();
    Must(store().Drop(name_));
    variables_.erase(name_);
  }

  void Compare() { ASSERT_EQ(Image(store()), ImageOf(variables_)); }

  std::mt19937_64 random_{Seed()};
  size_t increments_ = 0;
  size_t dropped_ = 0;

 private:
  size_t Below(size_t limit) { return random_() % limit; }
  double Tenths(size_t limit) { return 0.1 * static_cast<double>(Below(limit)); }
  ModelVariable& variable() { return variables_.at(name_); }

  Keys RandomKeys() {
    Keys keys(Below(Below(10) == 0 ? 300 : 30));
    for (Key& key : keys) key = Below(1 + Below(600)) - 3;
    return keys;
  }

  Optimizer RandomOptimizer() {
    const double lr = 0.01 * static_cast<double>(1 + Below(10));
    const Bounds bounds{-0.5, 1.5};
    const auto choices = std::to_array<Optimizer>(
        {SGD{lr}, SGD{lr, 0.9, 0, 0.01}, Adagrad{lr, 0.01, lr},
         Adagrad{.lr = lr, .weight_bounds = bounds}, RowwiseAdagrad{lr}, Adam{lr}, AdamW{lr},
         FTRL{lr, 0.1}, PaddleAdagrad{lr}, PaddleStdAdagrad{lr}, PaddleAdagradV2{lr},
         PaddleAdam{lr}, PaddleSharedAdam{lr}});
    return choices[Below(choices.size())];
  }

  void ChooseLifetime(VariableSpec& spec) {
    const std::array<std::optional<Admission>, 4> admissions{MinCount{1 + Below(4)},
                                                             Probability{0.5}};
    spec.admission = admissions[Below(4)];
    spec.expiry = Below(2) == 0 ? std::optional(Idle{2 + Below(3)}) : std::nullopt;
  }

  void CreateVariable() {
    const std::array<Initializer, 4> initializers{Constant{1}, Uniform{}, Normal{},
                                                  TruncatedNormal{}};
    // Some share a width, so that weights can be loaded from one into another.
    VariableSpec spec{static_cast<uint32_t>(Below(2) == 0 ? 5 : 1 + Below(20)), RandomOptimizer(),
                      initializers[Below(4)], random_()};
    if (Below(4) != 0) {
      spec.dtype = static_cast<DType>(Below(3));
      ChooseLifetime(spec);
      if (spec.dim > 1 && Below(2) == 0) {
        spec.accessor = {.embedx_threshold = Tenths(30),
                         .show_click_decay_rate = 0.9,
                         .delete_threshold = Tenths(4)};
        if (Below(2) == 0) spec.accessor->embed_optimizer = RandomOptimizer();
      }
    }
    Create(name_, spec);
    variables_.emplace(name_, ModelVariable{Accessor(spec, StoredSeed(spec, name_))});
  }

  void Write(const WriteOp& op) {
    Must(store().Write(std::array{op}));
    variable().Write(op);
  }

  void PushOrAdd(WriteKind kind) {
    const Keys keys = RandomKeys();
    const Floats values = RandomFloats(random_, keys.size() * variable().spec().dim);
    WriteOp op{kind, name_, keys, {{kWeights, std::as_bytes(std::span(values))}}};
    if (kind == WriteKind::kAdd) return Write(op);
    if (Below(4) == 0) op.lr = Tenths(3);
    std::map<std::string_view, std::vector<double>> tallies;
    for (const std::string_view name : {kClick, kCount, kShow}) {
      if (Below(2) == 0 || (name != kCount && !variable().spec().accessor)) continue;
      for (size_t i = 0; i < keys.size(); ++i)
        tallies[name].push_back(static_cast<double>(Below(3)));
      op.columns.push_back({name, std::as_bytes(std::span(tallies[name]))});
    }
    Write(op);
  }

  size_t RandomColumn() { return Below(variable().accessor.columns().size()); }

  void Assign() {
    const Keys keys = RandomKeys();
    const Column column = variable().accessor.columns()[RandomColumn()];
    std::vector<std::byte> values(keys.size() * column.row_bytes());
    for (size_t i = 0; i < keys.size() * column.width; ++i) {
      if (column.type == ColumnType::kFloat32)
        StoreUnaligned(&values[i * 4], static_cast<float>(Tenths(10)));
      if (column.type == ColumnType::kFloat64) StoreUnaligned(&values[i * 8], Tenths(50));
      if (column.type == ColumnType::kInt64) StoreUnaligned(&values[i * 8], Below(2));
    }
    const WriteKind kind = Below(4) == 0 ? WriteKind::kInsert : WriteKind::kAssign;
    Write({kind, name_, keys, {{column.name, values}}});
  }

  void Read() {
    const Keys keys = RandomKeys();
    const size_t index = RandomColumn();
    const Column& column = variable().accessor.columns()[index];
    const Missing missing = Below(2) == 0 ? Missing::kInit : Missing::kZeros;
    std::vector<std::byte> values(keys.size() * column.row_bytes());
    std::vector<uint8_t> found(keys.size());
    Must(store().Read(std::array{ReadOp{name_, keys, {{column.name, values}}, missing, found}}));
    for (size_t i = 0; i < keys.size(); ++i) {
      ASSERT_EQ(found[i] != 0, variable().Has(keys[i]));
      ASSERT_EQ(AsText(values).substr(i * column.row_bytes(), column.row_bytes()),
                variable().Read(keys[i], index, missing))
          << column.name << " of " << keys[i];
    }
  }

  void Shrink() {
    ShrinkOptions options{.min_norm = Below(4) == 0 ? Tenths(5) : 0};
    if (Below(2) == 0)
      options.now = std::max<int64_t>(
          0, variable().counters.users_clock() - 1 + static_cast<int64_t>(Below(4)));
    const uint64_t dropped = Must(store().Shrink(name_, options));
    ASSERT_EQ(dropped, variable().Shrink(options));
    dropped_ += dropped;
  }

  static bool RefusedAsEmpty(const Status& status) {
    return Fails(status, StatusCode::kFailedPrecondition, {"no rows to save"});
  }

  void Save() {
    const SaveOptions options{.incremental = Below(4) != 0};
    const bool all = Below(2) == 0;
    const auto saved = all ? store().SaveAll(save_, options) : store().Save(name_, save_, options);
    if (RefusedAsEmpty(saved.status())) {
      ASSERT_EQ(Must(store().Size(name_)), 0);
      ASSERT_EQ(ImageOfSave(save_), ImageOf(saved_));
      return;
    }
    const SaveResult result = Must(saved);
    if (options.incremental) increments_ += (all ? variables_.size() : 1) - result.fallbacks.size();
    if (all) saved_ = variables_;
    saved_.insert_or_assign(name_, variable());
    ASSERT_EQ(ImageOfSave(save_), ImageOf(saved_));
  }

  void Export() {
    const bool scored = std::ranges::any_of(
        variables_, [](const auto& entry) { return entry.second.spec().accessor.has_value(); });
    const auto least = !scored || Below(8) == 0 ? std::nullopt : std::optional(0.5);
    const SaveOptions options{.incremental = true, .weights_only = true, .min_score = least};
    if (const Status status = store().SaveAll(dir_ / "export", options).status(); !status.ok()) {
      ASSERT_TRUE(RefusedAsEmpty(status)) << status;
      std::filesystem::remove_all(dir_ / "export");
      Must(store().SaveAll(dir_ / "export", options));
    }
    const StoreImage image = ImageOfSave(dir_ / "export");
    ASSERT_EQ(image.size(), variables_.size());
    for (const auto& [name, model] : variables_) {
      Rows expected;
      for (const auto& [key, row] : model.rows) {
        const bool low = least && model.spec().accessor &&
                         model.accessor.Score(model.counters.clock, row.payload.data()) < *least;
        if (row.visible() && !low) expected[key] = model.Read(key, 0, Missing::kZeros);
      }
      ASSERT_EQ(image.at(name).rows, expected) << name;
    }
  }

  void Load() {
    if (saved_.empty()) return;
    const auto& [source, saved] =
        *std::next(saved_.begin(), static_cast<ptrdiff_t>(Below(saved_.size())));
    const bool weights_only = saved.spec().dim == variable().spec().dim && Below(2) == 0;
    Must(store().Load(name_, save_, {source, weights_only}));
    variable() = weights_only ? saved.As(variable().accessor, Keep::kWeightsOnly,
                                         variable().counters.OnlyClock())
                              : saved;
  }

  void Configure() {
    VariableSpec spec = variable().spec();
    if (Below(2) == 0) spec.optimizer = RandomOptimizer();
    if (Below(2) == 0) ChooseLifetime(spec);
    Must(store().Configure(name_, {spec.optimizer, spec.admission, spec.expiry}));
    Counters counters = variable().counters;
    if (spec.optimizer.index() != variable().spec().optimizer.index()) counters.steps = 0;
    variable() =
        variable().As({spec, variable().accessor.stored_seed()}, Keep::kAllThatFits, counters);
  }

  std::string name_;
  ModelVariables variables_;
  ModelVariables saved_;
};

ON_EVERY_TOPOLOGY(Model);

TEST_P(Model, AgreesWithAPlainMap) {
  for (size_t call = 0; call < Rounds(5000, 60'000) && !HasFailure(); ++call) {
    SCOPED_TRACE(fmt::format("seed {}, call {}", Seed(), call));
    MakeRandomCall();
  }
  Compare();
  EXPECT_GT(increments_, 10);
  EXPECT_GT(dropped_, 100);
}

}  // namespace
}  // namespace sparsekv
