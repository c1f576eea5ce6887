// The rules of resizes and of isolation, in the cases that real processes seldom reach.
#include <nlohmann/json.hpp>

#include "engine/log/retry_ledger.h"
#include "engine/state/timed_hold.h"
#include "rpc/group/group_host.h"
#include "rpc/replica/membership.h"
#include "rpc/replica/rearrangements.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using std::chrono::seconds;
using testing::ElementsAre;

constexpr uint64_t kJob = 77;

// Servers 1 to `count` each have a share, and the others are spares.
ClusterMap MapOf(uint32_t count, ServerId servers) {
  ClusterMap map{.id = 1, .epoch = 10};
  for (ServerId id = 1; id <= servers; ++id) {
    map.servers[id] = {fmt::format("host{}:1", id)};
    if (id <= count) map.shares.push_back({.term = id, .primary = id, .in_sync = {id}});
  }
  return map;
}

void BeginResize(ClusterMap& map, uint32_t count) {
  v1::ManageRequest request;
  request.mutable_begin()->set_job(kJob);
  request.mutable_begin()->set_count(count);
  request.mutable_begin()->set_copies(1);
  for (const auto& [id, server] : map.servers) request.mutable_begin()->add_available(id);
  ++map.epoch;
  Must(Rearrange(map, request));
}

StatusOr<bool> Commit(ClusterMap& map, uint64_t layout) {
  v1::ManageRequest request;
  request.set_commit(layout);
  ++map.epoch;
  return Rearrange(map, request);
}

std::vector<ServerId> PrimariesAfterResize(ClusterMap map, uint32_t count) {
  BeginResize(map, count);
  Must(Commit(map, map.epoch));
  std::vector<ServerId> primaries;
  primaries.reserve(count);
  for (const ClusterMap::Share& share : map.shares) primaries.push_back(share.primary);
  return primaries;
}

Membership ServingPrimary(const ClusterMap& map) {
  Membership rules(1, map, {0, true}, {}, {});
  rules.NoteOpened(0, 0);
  rules.Begin();
  return rules;
}

TEST(Resize, GivesEachServerTheShareThatItHasMostOf) {
  EXPECT_THAT(PrimariesAfterResize(MapOf(2, 3), 3), ElementsAre(1, 3, 2));
  EXPECT_THAT(PrimariesAfterResize(MapOf(3, 5), 5), ElementsAre(1, 4, 2, 5, 3));
  EXPECT_THAT(PrimariesAfterResize(MapOf(4, 4), 2), ElementsAre(1, 3));
}

TEST(Resize, IsBarredByANewPrimaryOrARestartedBuilder) {
  ClusterMap map = MapOf(2, 3);
  BeginResize(map, 3);
  const uint64_t layout = map.epoch;
  ClusterMap taken_over = map;
  ++taken_over.shares[1].term;
  EXPECT_TRUE(absl::IsAborted(Commit(taken_over, layout).status()));
  ClusterMap restarted = map;
  Must(Register(restarted, 3, {.address = "host3:1", .joined = ++restarted.epoch}, true));
  EXPECT_TRUE(absl::IsAborted(Commit(restarted, layout).status()));
  EXPECT_TRUE(Must(Commit(map, layout)));
  EXPECT_FALSE(Must(Commit(map, layout)));
}

TEST(Resize, KeepsAPrimarySealedUntilTheMapHasDroppedIt) {
  ClusterMap map = MapOf(2, 3);
  Membership rules = ServingPrimary(map);
  ASSERT_TRUE(rules.BeginResizeJob(kJob));
  EXPECT_FALSE(rules.Seal());
  BeginResize(map, 3);
  rules.Learn(map, {});
  EXPECT_FALSE(rules.Propose({}));
  ASSERT_TRUE(rules.Seal());
  rules.EndResizeJob();
  EXPECT_EQ(rules.sealed_for(), kJob);
  rules.Learn(rules.Propose({}).value_or(map), {});
  EXPECT_EQ(rules.sealed_for(), 0);
}

TEST(Resize, MergesLedgersAndRefusesToFinishAHalfDoneWrite) {
  const Origin whole{.writer = 1, .sequence = 5, .servers = 2};
  const Origin half{.writer = 2, .sequence = 3, .servers = 2};
  const Origin late{.writer = 3, .sequence = 1, .servers = 2};
  RetryLedger first;
  RetryLedger second;
  for (const Origin& origin : {whole, half, late}) first.Note({9, origin.writer}, origin);
  second.Note({8, 1}, whole);
  for (RetryLedger* ledger : {&first, &second}) ledger->CloseOpenWrites({{2, 3}, {3, 1}});
  second.Note({8, 2}, late);

  RetryLedger merged;
  merged.Adopt(RetryLedger::Merge(std::vector<Json>{first.Export(), second.Export()}));
  RetryLedger restarted;
  restarted.Import(merged.Export());
  EXPECT_TRUE(Must(restarted.Applied(whole)));
  EXPECT_TRUE(Must(restarted.Applied(late)));
  EXPECT_TRUE(absl::IsAborted(restarted.Applied(half).status()));
  EXPECT_FALSE(Must(restarted.Applied({.writer = 2, .sequence = 4})));
}

TEST(Isolation, EndsTheLeaseOnlyIfAWitnessWasAlive) {
  const ClusterMap map = MapOf(1, 2);
  Membership rules = ServingPrimary(map);
  EXPECT_TRUE(rules.HasLease(seconds(60)));
  rules.NoteWitness(map, seconds(1));
  EXPECT_TRUE(rules.HasLease(seconds(5)));
  EXPECT_FALSE(rules.HasLease(seconds(7)));

  ClusterMap later = map;
  ++later.epoch;
  rules.NoteWitness(later, seconds(7));
  EXPECT_TRUE(rules.HasLease(seconds(8)));
  later.shares[0].stand_in = 2;
  rules.NoteWitness(later, seconds(12));
  rules.NoteWitness(map, seconds(12));
  EXPECT_FALSE(rules.HasLease(seconds(13)));

  // The witness was stopped while etcd was up.
  rules.Learn({.id = 1, .epoch = later.epoch + 1, .shares = map.shares, .servers = map.servers},
              {});
  rules.NoteEtcdRead(seconds(30));
  EXPECT_TRUE(rules.HasLease(seconds(90)));
}

TEST(Isolation, EndsTheLeaseOfAShareThatLacksCopies) {
  ClusterMap map = MapOf(1, 1);
  map.copies = 2;
  const Membership rules = ServingPrimary(map);
  EXPECT_TRUE(rules.HasLease(seconds(4)));
  EXPECT_FALSE(rules.HasLease(seconds(6)));
}

TEST(TimedHold, LetsWritesGoOnByItselfAndThenCannotBeKept) {
  Barriers barriers;
  const auto hold = [&] {
    return std::make_unique<Barriers::Barrier>(barriers, Barriers::Kind::kHold, std::nullopt);
  };
  const Keys keys{1};
  const std::vector<WriteOp> write{{WriteKind::kErase, "emb", keys}};
  std::atomic<int> expiries = 0;
  {
    TimedHold lapsing(hold(), std::chrono::milliseconds(1), [&] { ++expiries; });
    ASSERT_TRUE(Eventually([&] { return expiries == 1; }));
    EXPECT_FALSE(barriers.BlocksWrite({}, write));
    EXPECT_FALSE(lapsing.Keep());
  }
  TimedHold kept(hold(), seconds(600), [&] { ++expiries; });
  EXPECT_TRUE(kept.Keep());
  EXPECT_TRUE(barriers.BlocksWrite({}, write));
  EXPECT_EQ(expiries, 1);
}

TEST(Drain, KeepsUnreadMailWhenAMemberLeavesBeforeTheHandOver) {
  const auto engine = Must(Engine::Open({}, {}));
  GroupHost host(*engine);
  uint64_t group = 0;
  const auto from = [&](uint32_t rank) {
    v1::GroupRequest request;
    v1::Membership& who = *request.mutable_session()->mutable_membership();
    who.set_group("trainers");
    who.set_id(group);
    who.set_rank(rank);
    who.set_member(rank + 1);
    return request;
  };
  const auto ask = [](GroupHost& server, const v1::GroupRequest& request) {
    v1::GroupReply reply;
    server.Await(request, [&](GroupHost::Reply answer) { reply = Must(std::move(answer)); });
    return reply;
  };
  for (const uint32_t rank : {0, 1}) {
    v1::GroupRequest join = from(rank);
    join.mutable_join()->set_size(2);
    join.mutable_join()->set_timeout_ms(60'000);
    group = Must(host.Meet(join)).id();
  }
  v1::GroupRequest send = from(0);
  send.mutable_send()->set_rank(1);
  send.mutable_send()->set_sequence(1);
  send.mutable_send()->set_data("unread");
  ASSERT_FALSE(ask(host, send).pending());

  Must(host.PauseAndLogMail());
  v1::GroupRequest leave = from(0);
  leave.mutable_leave();
  Must(host.Meet(leave));

  // A successor knows only what was logged.
  v1::GroupRequest receive = from(1);
  receive.mutable_receive();
  EXPECT_EQ(ask(*Must(GroupHost::Of(*engine)), receive).mail().data(), "unread");
}

}  // namespace
}  // namespace sparsekv
