// A plan gives the same bits as separate pulls and pushes, whatever happens between the two.
#include "accessor/pooling.h"
#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

using Lookup = StepPlan::Lookup;
using Gradient = StepPlan::Gradient;

constexpr uint32_t kDim = 19;
constexpr Key kKeys = 900;

// A lookup's arrays. Without bounds, it has one output for each key.
struct Drawn {
  Drawn(std::mt19937_64& random, bool pooled) : keys(random() % 600) {
    for (Key& key : keys) key = random() % (1 + random() % kKeys);
    for (int64_t end = 0; pooled && (bounds.empty() || bounds.back() < std::ssize(keys));) {
      bounds.push_back(std::min(end, std::ssize(keys)));
      end += static_cast<int64_t>(random() % 5);
    }
    mean = pooled && random() % 2 == 0;
    if (pooled && !mean) weights = RandomFloats(random, keys.size());
    gradient = RandomFloats(random, (pooled ? bounds.size() - 1 : keys.size()) * kDim);
    output.resize(gradient.size());
  }

  Lookup In(std::string_view variable) { return {variable, keys, output, bounds, weights, mean}; }

  Floats PlainOutput(Store& store, std::string_view variable) const {
    Floats rows = Pull(store, variable, keys);
    if (bounds.empty()) return rows;
    Floats pooled(output.size());
    Must(Pool({bounds, weights, kDim, mean}, rows, pooled));
    return pooled;
  }

  Floats GradientByKey() const {
    if (bounds.empty()) return gradient;
    Floats rows(keys.size() * kDim);
    Must(RowGradients({bounds, weights, kDim, mean}, gradient, rows));
    return rows;
  }

  Keys keys;
  std::vector<int64_t> bounds;
  Floats weights;
  bool mean = false;
  Floats gradient;
  Floats output;
};

// The variables "one" and "two" are trained through plans, and their twins in `plain_` without.
class Plans : public StoreTest {
 protected:
  void CreateAll(const VariableSpec& spec) {
    for (Store* each : {&store(), static_cast<Store*>(plain_.get())}) {
      for (const char* name : {"one", "two"}) Must(each->CreateSparse(name, spec));
    }
  }

  // `meanwhile` runs on both stores, between the pull and the push.
  void Step(const std::function<void(Store&)>& meanwhile = [](Store&) {}) {
    Drawn alone(random_, /*pooled=*/random_() % 3 == 0);
    Drawn first(random_, /*pooled=*/true);
    Drawn second(random_, /*pooled=*/false);
    StepPlan plan(store());
    Must(plan.Pull(std::array{first.In("two"), alone.In("one"), second.In("two")}));
    EXPECT_EQ(AsRow(alone.output), AsRow(alone.PlainOutput(*plain_, "one")));
    EXPECT_EQ(AsRow(first.output), AsRow(first.PlainOutput(*plain_, "two")));
    EXPECT_EQ(AsRow(second.output), AsRow(second.PlainOutput(*plain_, "two")));
    meanwhile(store());
    meanwhile(*plain_);

    Must(SparseVariable(*plain_, "one").Push(alone.keys, alone.GradientByKey(), 0.5));
    Keys keys = first.keys;
    keys.insert(keys.end(), second.keys.begin(), second.keys.end());
    Floats rows = first.GradientByKey();
    rows.insert(rows.end(), second.gradient.begin(), second.gradient.end());
    Must(SparseVariable(*plain_, "two").Push(keys, rows));
    // The plan must not depend on the caller's keys any more.
    for (Drawn* each : {&alone, &first, &second}) std::ranges::fill(each->keys, 0);
    Must(plan.Push(std::array{Gradient{first.gradient}, Gradient{alone.gradient, 0.5},
                              Gradient{second.gradient}}));
  }

  std::mt19937_64 random_{Seed()};
  const std::unique_ptr<LargeScaleKV> plain_ = Must(LargeScaleKV::Open({}));
};

ON_EVERY_TOPOLOGY(Plans);

TEST_P(Plans, GiveTheBitsOfPlainCalls) {
  for (const VariableSpec& spec : {VariableSpec{kDim, Adagrad{}}, EveryFeature(kDim)}) {
    CreateAll(spec);
    for (int step = 0; step < 6; ++step) Step();
    EXPECT_EQ(Image(store()), Image(*plain_));
    for (const char* name : {"one", "two"}) {
      Must(store().Drop(name));
      Must(plain_->Drop(name));
    }
  }
}

TEST_P(Plans, StayRightWhenRowsAreMovedEvictedErasedOrLoadedOver) {
  CreateAll({kDim, Adagrad{}});
  Step();
  Must(store().SaveAll(save_));
  const auto on_both = [](const std::function<Status(const SparseVariable&)>& change) {
    return [change](Store& each) {
      for (const char* name : {"one", "two"}) Must(change(SparseVariable(each, name)));
    };
  };
  // An erase moves other rows into its holes. New rows evict the old, where memory is short.
  Step(on_both([](const SparseVariable& emb) { return emb.Erase(KeyRange(0, kKeys / 3, 3)); }));
  Step(on_both([](const SparseVariable& emb) {
    return emb.Push(KeyRange(kKeys / 2, 3000), Floats(size_t{3000} * kDim, 1));
  }));
  EXPECT_EQ(Image(store()), Image(*plain_));
  Step(on_both([](const SparseVariable& emb) { return emb.Erase(KeyRange(0, 4000)); }));
  EXPECT_EQ(Image(store()), Image(*plain_));
  Step([&](Store& each) { Must(each.LoadAll(save_)); });
  EXPECT_EQ(Image(store()), Image(*plain_));
}

TEST_P(Plans, FillAndTakeColumnsOfAWiderMatrix) {
  Must(Create("emb", PlainSgd(2)).Assign(Keys{1, 2}, Floats{1, 2, 3, 4}));
  const Keys keys{2, 1, 2};
  Floats matrix(9, -1);
  StepPlan plan(store());
  const std::span<float> columns = std::span(matrix).subspan(1);
  Must(plan.Pull(
      std::array{Lookup{.variable = "emb", .keys = keys, .output = columns, .stride = 3}}));
  EXPECT_EQ(matrix, (Floats{-1, 3, 4, -1, 1, 2, -1, 3, 4}));
  Must(plan.Push(std::array{Gradient{.values = columns, .stride = 3}}));
  EXPECT_EQ(Pull(store(), "emb", {1, 2}), (Floats{0, 0, -3, -4}));
}

TEST_P(Plans, RefuseBadInputAndChangeNothing) {
  Create("emb", PlainSgd(1));
  const Keys keys{1, 2, 1};
  Floats two(2);
  Floats three(3);
  StepPlan plan(store());
  const auto pull = [&](const Lookup& lookup) { return plan.Pull({&lookup, 1}); };
  const auto push = [&](const Gradient& gradient) { return plan.Push({&gradient, 1}); };
  const std::vector<int64_t> bounds{0, 1, 3};
  EXPECT_ERROR(pull({"other", keys, three}), kNotFound, "other");
  EXPECT_ERROR(pull({"emb", keys, two}), kInvalidArgument, "emb", "got 2 values");
  EXPECT_ERROR(pull({"emb", keys, two, std::vector<int64_t>{0, 4, 3}}), kInvalidArgument, "bounds");
  EXPECT_ERROR(pull({"emb", keys, two, bounds, two}), kInvalidArgument, "2 weights for 3 keys");
  EXPECT_ERROR(pull({"emb", keys, three, {}, three}), kInvalidArgument, "need bounds");
  EXPECT_ERROR(push({three}), kInvalidArgument, "the 0 lookups");

  Must(pull({"emb", keys, two, bounds}));
  EXPECT_ERROR(push({three}), kInvalidArgument, "got 3 values");
  EXPECT_ERROR(push({Floats{0, NAN}}), kInvalidArgument, "nan in its gradient");
  EXPECT_ERROR(push({.values = two, .clicks = std::vector<double>(3)}), kInvalidArgument, "click");
  EXPECT_EQ(Must(store().Size("emb")), 0);
  Must(push({Floats{1, 10}}));
  EXPECT_EQ(Pull(store(), "emb", {1, 2}), (Floats{-11, -10}));

  Must(store().Drop("emb"));
  Create("emb", PlainSgd(2));
  EXPECT_ERROR(push({two}), kInvalidArgument, "emb");
}

}  // namespace
}  // namespace sparsekv
