// Helpers that most tests share: checks of errors, sample data, and images of a store's contents.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>

#include "sparsekv/sparsekv.h"
#include "tests/support/process.h"

namespace sparsekv {

using absl::StatusCode;
using Floats = std::vector<float>;
using Keys = std::vector<Key>;

testing::AssertionResult Fails(const Status& status, StatusCode code,
                               std::initializer_list<std::string_view> phrases);

template <typename T>
testing::AssertionResult Fails(const StatusOr<T>& result, StatusCode code,
                               std::initializer_list<std::string_view> phrases) {
  return Fails(result.status(), code, phrases);
}

// The call fails with this code, and its message has each of the phrases.
#define EXPECT_ERROR(call, code, ...) EXPECT_TRUE(Fails(call, StatusCode::code, {__VA_ARGS__}))

// The size and seed of randomized tests. `./dev torture` sets SPARSEKV_TORTURE to a seed, and
// Rounds then returns `torture` instead of `quick`.
size_t Rounds(size_t quick, size_t torture);
uint64_t Seed();

// A spec in which rows start at 0, and pushing g subtracts g.
inline VariableSpec PlainSgd(uint32_t dim) { return {dim, SGD{.lr = 1}, Constant{0}}; }

// A spec with half precision, admission by count, expiry and the click-through accessor. It deletes
// no row for a low score, so repeating a finished shrink drops nothing more.
inline VariableSpec EveryFeature(uint32_t dim) {
  return {.dim = dim,
          .optimizer = AdamW{0.01},
          .dtype = DType::kBFloat16,
          .admission = MinCount{2},
          .expiry = Idle{2},
          .accessor = ClickThrough{
              .embedx_threshold = 0.25, .delete_threshold = 0, .embed_optimizer = FTRL{}}};
}

Keys KeyRange(Key first, size_t count, Key stride = 1);
Floats RandomFloats(std::mt19937_64& random, size_t count);
Floats Pull(Store& store, std::string_view name, const Keys& keys,
            Missing missing = Missing::kInit);

// Each key's columns, concatenated. They are strings so that they compare bit by bit.
using Rows = std::map<Key, std::string>;
std::string AsRow(std::span<const float> values);

struct VariableImage {
  VariableSpec spec;
  uint64_t steps = 0;
  Rows rows;
  uint64_t waiting_keys = 0;
  int64_t clock = 0;
  bool operator==(const VariableImage&) const = default;
};
using StoreImage = std::map<std::string, VariableImage>;
void PrintTo(const VariableImage& image, std::ostream* out);

// Reads all that the store holds. Fails if a key appears twice, or if a variable's size differs
// from the number of rows scanned.
StatusOr<StoreImage> TryImage(Store& store);
inline StoreImage Image(Store& store) { return Must(TryImage(store)); }
StatusOr<StoreImage> TryImageOfSave(const std::string& directory);
inline StoreImage ImageOfSave(const std::string& directory) {
  return Must(TryImageOfSave(directory));
}

// Runs body(0) ... body(count - 1) at once, and rethrows what any of them throws.
void InThreads(size_t count, const std::function<void(size_t)>& body);
// Polls `condition` for up to a minute, and returns whether it came true. Use it to wait for
// background work.
bool Eventually(const std::function<bool()>& condition);

}  // namespace sparsekv
