#include "engine/request/row_sums.h"

#include <map>
#include <random>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// Large and small pushes take different routes, and only some carry clicks.
TEST(GradientSums, GiveTheBitsOfAddingEachRowInTurn) {
  std::mt19937_64 random(1);
  GradientSums sums;
  Gradients expected;
  std::map<Key, size_t> places;
  for (int push = 0; push < 200; ++push) {
    std::vector<Key> keys(push % 20 == 0 ? 400 : random() % 12);
    for (Key& key : keys) key = random() % 1000;
    const Floats rows = RandomFloats(random, 2 * keys.size());
    const std::vector<double> clicks(keys.size(), 1);
    const bool has_clicks = push % 7 == 6;
    WriteOp op{.keys = keys, .columns = {{kWeights, std::as_bytes(std::span(rows))}}};
    if (has_clicks) op.columns.push_back({kClick, std::as_bytes(std::span(clicks))});
    sums.Add(op);

    for (size_t i = 0; i < keys.size(); ++i) {
      const auto [place, is_new] = places.try_emplace(keys[i], places.size());
      if (is_new) expected.keys.push_back(keys[i]);
      expected.rows.resize(2 * places.size());
      expected.counts.resize(places.size());
      expected.clicks.resize(places.size());
      for (const size_t j : {0, 1}) expected.rows[2 * place->second + j] += rows[2 * i + j];
      expected.counts[place->second] += 1;
      expected.clicks[place->second] += has_clicks ? 1 : 0;
    }
  }
  const Gradients found = std::move(sums).Release();
  EXPECT_EQ(found.keys, expected.keys);
  EXPECT_EQ(found.rows, expected.rows);
  EXPECT_EQ(found.counts, expected.counts);
  EXPECT_EQ(found.shows, expected.counts);
  EXPECT_EQ(found.clicks, expected.clicks);
}

}  // namespace
}  // namespace sparsekv
