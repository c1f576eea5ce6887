// The rules for copies, in simulated histories and in a few cases that those do not reach.
#include "tests/rpc/replica/simulator.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Simulation, LosesNoWriteAndNeverHasTwoPrimaries) {
  const bool at_length = std::getenv("SPARSEKV_TORTURE") != nullptr;
  const uint64_t histories = at_length ? 100'000 : 200;
  History total;
  for (uint64_t seed = 0; seed < histories; ++seed) {
    const History history = Simulate(seed, {});
    ASSERT_EQ(history.violation, "") << "seed " << seed;
    ASSERT_TRUE(history.healed || !history.could_heal) << "seed " << seed;
    total.acknowledged += history.acknowledged;
    total.terms += history.terms;
  }
  EXPECT_GT(total.terms, 2 * histories);
  fmt::print("{} histories, {} terms, {} acknowledged writes\n", histories, total.terms,
             total.acknowledged);
}

TEST(Simulation, FailsWithoutAnyOneOfTheRules) {
  using Rules = Membership::Rules;
  const std::map<std::string, bool Rules::*> rules{
      {"refuse_older_terms", &Rules::refuse_older_terms},
      {"record_removal_first", &Rules::record_removal_first},
      {"promote_only_in_sync", &Rules::promote_only_in_sync},
      {"wait_out_lease", &Rules::wait_out_lease},
      {"await_before_admitting", &Rules::await_before_admitting},
      {"distrust_after_reboot", &Rules::distrust_after_reboot},
      {"sync_before_dropping", &Rules::sync_before_dropping}};
  for (const auto& [name, rule] : rules) {
    Rules without;
    without.*rule = false;
    // The rarest fault shows in one history of several thousand, and one of those is near.
    uint64_t seed = 7600;
    while (seed < 50'000 && Simulate(seed, without).violation.empty()) ++seed;
    EXPECT_LT(seed, 50'000) << name;
    fmt::print("without {}, seed {}: {}\n", name, seed, Simulate(seed, without).violation);
  }
}

// Starts a server on each host in turn, and returns each share's hosts.
std::vector<std::string> Place(size_t count, uint32_t copies, std::string_view hosts) {
  ClusterMap map{.copies = copies, .shares = std::vector<ClusterMap::Share>(count)};
  for (size_t i = 0; i < hosts.size(); ++i) {
    Must(Register(map, i + 1, {fmt::format("{}:{}", hosts[i], i + 1)}, /*is_blank=*/true));
    if (!TakePlace(map, i + 1, std::nullopt)) continue;
    const uint32_t index = *map.ShareOf(i + 1);
    ClusterMap::Share& share = map.shares[index];
    share = {.primary = share.in_sync[0], .in_sync = share.members()};
    if (share.in_sync.size() > copies) Drop(map, index, MostRedundant(map, share), "surplus");
  }
  std::vector<std::string> shares;
  for (const ClusterMap::Share& share : map.shares) {
    std::string& own = shares.emplace_back();
    for (const ServerId id : share.in_sync) own += map.servers.at(id).address[0];
  }
  return shares;
}

TEST(Placement, SpreadsEachSharesCopiesOverHosts) {
  using testing::ElementsAre;
  EXPECT_THAT(Place(2, 2, "aabb"), ElementsAre("ab", "ab"));
  EXPECT_THAT(Place(2, 2, "abab"), ElementsAre("ab", "ba"));
  EXPECT_THAT(Place(3, 2, "abcabc"), ElementsAre("ac", "ba", "cb"));
  EXPECT_THAT(Place(2, 2, "aaaa"), ElementsAre("aa", "aa"));
  // Those that come late replace the backups that share a host with their primaries.
  EXPECT_THAT(Place(2, 2, "aaaabbb"), ElementsAre("ab", "ab"));
}

TEST(ClusterMap, RefusesOneThatIsDamaged) {
  ClusterMap map{.id = 7, .name = "n", .shares = {{.term = 1, .primary = 1, .in_sync = {1}}}};
  EXPECT_FALSE(ClusterMap::Decode(map.Encode()).ok());
  map.servers[1] = {"host:1"};
  const std::string text = map.Encode();
  EXPECT_EQ(Must(ClusterMap::Decode(text)).Encode(), text);
  for (size_t length = 0; length < text.size(); ++length)
    EXPECT_FALSE(ClusterMap::Decode(text.substr(0, length)).ok());
}

}  // namespace
}  // namespace sparsekv
