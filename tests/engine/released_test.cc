// Numbers that users' stored rows depend on. None of them may ever change.
#include "table/partition.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Released, KeysKeepTheirHashesPartitionsAndServers) {
  for (const auto& [key, hash, partition] :
       std::vector<std::tuple<Key, uint64_t, uint32_t>>{{0, 0xc77b3abb6f87acd9, 797},
                                                        {1, 0x2fbc593564db792e, 190},
                                                        {123456789, 0x27196ab4438f6ad5, 156},
                                                        {UINT64_MAX, 0x5111c7e47d784413, 324}}) {
    EXPECT_EQ(HashKey(key), hash) << key;
    EXPECT_EQ(PartitionOfHash(hash), partition) << key;
  }
  std::vector<uint32_t> starts;
  starts.reserve(7);
  for (uint32_t server = 0; server < 7; ++server)
    starts.push_back(PartitionRange().Piece(server, 7).begin);
  EXPECT_THAT(starts, testing::ElementsAre(0, 146, 292, 438, 585, 731, 877));
  EXPECT_EQ(HashText("cat"), 0x42548a8a111c54eeU);
}

TEST(Released, KeysKeepTheirFirstValues) {
  for (const auto& [initializer, values] : std::vector<std::pair<Initializer, Floats>>{
           {Uniform{.low = -1, .high = 1},
            {0.506900072F, -0.759304523F, 0.43941018F, -0.562461913F, 0.260901719F, 0.354122639F}},
           {Normal{.mean = 1, .std = 2},
            {1.67020917F, -0.00393135054F, 4.20893288F, -1.50872684F, 2.16368985F, 4.63039827F}},
           {TruncatedNormal{.mean = 0, .std = 1},
            {0.335104555F, -0.501965702F, 1.60446632F, -1.25436342F, 0.581844866F, 1.81519926F}}}) {
    const auto store = Must(LargeScaleKV::Open({}));
    Must(store->CreateSparse("emb", {.dim = 3, .initializer = initializer, .seed = 7}));
    EXPECT_EQ(Pull(*store, "emb", Keys{0, UINT64_MAX}), values);
  }
}

// The Python tests check every column of this fixture. This test also runs in builds without
// Python, which may use another version of RocksDB.
TEST(Released, ADataDirectoryOpens) {
  const TempDir dir;
  std::filesystem::copy(Path(SPARSEKV_SOURCE_DIR) / "tests/fixtures/releases/0.1.0/data",
                        dir.path(), std::filesystem::copy_options::recursive);
  const auto store = Must(LargeScaleKV::Open({.dir = dir.path(), .memory_bytes = 16 * kMiB}));
  Floats expected;
  for (int key = 0; key < 60; ++key)
    expected.insert(expected.end(), {static_cast<float>(-3 * key), -3});
  EXPECT_EQ(Pull(*store, "plain", KeyRange(0, 60)), expected);
}

}  // namespace
}  // namespace sparsekv
