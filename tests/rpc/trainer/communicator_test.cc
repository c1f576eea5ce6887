// The four modes and the group of trainers, with a thread for each trainer.
#include <cmath>

#include "rpc/group/group_link.h"
#include "tests/support/deployment.h"

namespace sparsekv {
namespace {

using Mode = Communicator::Mode;
using std::chrono::milliseconds;
using testing::ElementsAre;

class Trainers : public StoreTest {
 protected:
  Trainers() { Create("emb", PlainSgd(1)); }

  std::unique_ptr<Communicator> Start(uint32_t rank, uint32_t count,
                                      Communicator::Options options = {}) {
    options.rank = rank;
    options.world_size = count;
    auto communicator = Must(Communicator::Open(store(), options));
    Must(communicator->Start());
    return communicator;
  }

  static Status Push(Store& trainer, Key key, float gradient, std::optional<double> lr = {}) {
    return SparseVariable(trainer, "emb").Push(Keys{key}, Floats{gradient}, lr);
  }
  float Stored(Key key) { return Pull(store(), "emb", {key})[0]; }
  uint64_t Steps() { return Must(store().Stats("emb")).variables[0].steps; }
};

INSTANTIATE_TEST_SUITE_P(On, Trainers,
                         testing::Values(Topology{.name = "Memory"},
                                         Topology{.name = "TwoServers", .servers = 2}),
                         testing::PrintToStringParamName());

TEST_P(Trainers, SyncAveragesInRankOrderWhoeverComesFirst) {
  // The quarters are 1, 2.5e8, -2.5e8 and 2. Summed in rank order, float32 rounds the 1 away,
  // leaving 2.
  const Floats gradients{4, 1e9, -1e9, 8};
  InThreads(4, [&](size_t rank) {
    const auto trainer = Start(rank, 4);
    for (Key key = 0; key < 20; ++key) {
      Must(Push(*trainer, key, gradients[rank]));
      EXPECT_EQ(Pull(*trainer, "emb", {key})[0], 0);
      Must(trainer->Step());
      EXPECT_EQ(Pull(*trainer, "emb", {key})[0], -2);
    }
  });
  EXPECT_EQ(Steps(), 20);
}

TEST_P(Trainers, SyncGoesOnWhenOneRunsOutOfData) {
  InThreads(2, [&](size_t rank) {
    const auto trainer = Start(rank, 2);
    for (Key batch = 0; batch < (rank == 0 ? 10 : 13); ++batch) {
      Must(Push(*trainer, 100 * rank + batch, 2));
      Must(trainer->Step());
    }
    Must(trainer->Stop());
  });
  EXPECT_EQ(Must(store().Size("emb")), 23);
  EXPECT_THAT(Pull(store(), "emb", {9, 109, 110, 112}), ElementsAre(-1, -1, -2, -2));
}

TEST_P(Trainers, NoModeMergesDifferentRatesOrLosesAPushAtStop) {
  for (const Mode mode : {Mode::kSync, Mode::kAsync, Mode::kHalfAsync, Mode::kGeo}) {
    const Key key = static_cast<Key>(mode);
    const auto trainer = Start(0, 1, {mode});
    for (const double lr : {1, 1, 10, 0, 100}) Must(Push(*trainer, key, 1, lr));
    EXPECT_ERROR(Push(*trainer, key, NAN), kInvalidArgument, "emb", "nan");
    Must(trainer->Stop());
    EXPECT_EQ(Stored(key), -112);
    EXPECT_FALSE(trainer->IsRunning());
    EXPECT_ERROR(Push(*trainer, key, 1), kFailedPrecondition, "start");
  }
  InThreads(2, [&](size_t rank) { Must(Push(*Start(rank, 2), 9, 2, rank == 0 ? 1 : 10)); });
  EXPECT_EQ(Stored(9), -11);
}

TEST_P(Trainers, ALateTrainerIsNamed) {
  const auto waiting = Start(0, 2, {.timeout = milliseconds(3000)});
  const auto late = Start(1, 2);
  Must(Push(*waiting, 1, 1));
  EXPECT_ERROR(waiting->Step(), kDeadlineExceeded, "trainer 1 did not reach step 1");
  EXPECT_ERROR(waiting->Flush(), kDeadlineExceeded, "trainer 1");
  EXPECT_ERROR(late->Step(), kAborted, "trainer 0 failed");
  EXPECT_EQ(waiting->Stop(), OkStatus());
  EXPECT_EQ(Stored(1), 0);
}

TEST_P(Trainers, AnAbortReachesTheOthersInEveryMode) {
  for (const Mode mode : {Mode::kSync, Mode::kAsync, Mode::kHalfAsync, Mode::kGeo}) {
    const auto first = Start(0, 2, {.mode = mode, .timeout = milliseconds(8000)});
    Start(1, 2, {mode})->Abort("bad data");
    Status status;
    EXPECT_TRUE(Eventually([&] { return !(status = first->Step()).ok(); }));
    EXPECT_ERROR(status, kAborted, "trainer 1 failed: bad data");
  }
}

TEST_P(Trainers, ANewGroupDiscardsTheOldStepAndRefusesLateWrites) {
  const auto survivor = Start(0, 2);
  // The other trainer joins, and then freezes.
  const auto link = Must(GroupLink::To(store()));
  v1::GroupRequest request;
  request.mutable_join()->set_size(2);
  request.mutable_join()->set_timeout_ms(60'000);
  v1::Membership& frozen = *request.mutable_session()->mutable_membership();
  frozen.set_group("trainers");
  frozen.set_rank(1);
  frozen.set_member(7);
  frozen.set_id(Must(link->Ask({0, 1}, request, link->timeout(), nullptr))[0].id());
  Must(link->Ask({1, link->server_count()}, request, link->timeout(), nullptr));

  Must(Push(*survivor, 1, 100));
  auto unfinished = std::async(std::launch::async, [&] { return survivor->Step(); });
  std::array<std::unique_ptr<Communicator>, 2> restarted;
  for (const uint32_t rank : {1, 0}) restarted[rank] = Start(rank, 2);
  InThreads(2, [&](size_t rank) {
    Must(Push(*restarted[rank], 1, 1));
    Must(restarted[rank]->Step());
  });
  EXPECT_ERROR(unfinished.get(), kAborted, "replaced");
  const Keys keys{1};
  const WriteOp erase{WriteKind::kErase, "emb", keys};
  EXPECT_ERROR(link->WriteAs(frozen, {&erase, 1}), kAborted, "replaced");
  EXPECT_EQ(Stored(1), -1);
}

TEST_P(Trainers, ANewJobsTrainersMeetInAnyOrder) {
  Start(0, 3)->Abort("out of memory");
  InThreads(3, [&](size_t rank) { Must(Push(*Start(rank, 3, {.job = "next"}), 1, 1)); });
  // Without job names, a new trainer takes over its rank in a group that never filled.
  const auto stale = Start(0, 3);
  const auto second = Start(1, 3);
  const auto first = Start(0, 3);
  const auto third = Start(2, 3);
  InThreads(3, [&](size_t rank) {
    Must((rank == 0 ? first : rank == 1 ? second : third)->Step());
  });
  EXPECT_ERROR(stale->Step(), kAborted, "replaced");
  EXPECT_EQ(Stored(1), -1);
}

TEST_P(Trainers, StartingAgainWaitsForTheSlowerTrainer) {
  InThreads(2, [&](size_t rank) {
    const auto trainer = Start(rank, 2);
    for (int epoch = 0; epoch < 3; ++epoch) {
      Must(trainer->Start());
      for (size_t batch = 0; batch < 1 + 5 * rank; ++batch) {
        Must(Push(*trainer, 1, 1));
        Must(trainer->Step());
      }
      Must(trainer->Stop());
    }
  });
  EXPECT_EQ(Stored(1), -18);
}

TEST_P(Trainers, AsyncLosesNothingAndBoundsItsQueue) {
  InThreads(2, [&](size_t rank) {
    const auto trainer = Start(rank, 2, {.mode = Mode::kAsync, .queue_size = 3});
    InThreads(2, [&](size_t) {
      for (int i = 0; i < 300; ++i) Must(Push(*trainer, 1, 1));
    });
    Must(trainer->Flush());
  });
  EXPECT_EQ(Stored(1), -1200);
  EXPECT_GE(Steps(), 1200 / 3);
}

TEST_P(Trainers, AnAsyncFailureSurfacesOnALaterCallOrAtStop) {
  for (const bool stops_first : {false, true}) {
    const auto trainer = Start(0, 1, {Mode::kAsync});
    // Each gradient is finite, so the push is accepted. Their sum is not, so sending it fails.
    Must(SparseVariable(*trainer, "emb").Push(Keys{1, 1}, Floats{3e38F, 3e38F}));
    Status status = stops_first ? trainer->Stop() : OkStatus();
    EXPECT_TRUE(stops_first || Eventually([&] { return !(status = trainer->Step()).ok(); }));
    EXPECT_ERROR(status, kInvalidArgument, "background", "emb");
    EXPECT_EQ(trainer->Stop(), OkStatus());
  }
}

TEST_P(Trainers, HalfAsyncThreadsPushTogetherAndWaitForNoTrainer) {
  const auto trainer = Start(0, 2, {.mode = Mode::kHalfAsync, .threads = 3});
  InThreads(3, [&](size_t thread) {
    for (Key batch = 0; batch < (thread == 0 ? 30 : 20); ++batch) {
      Must(Push(*trainer, batch, 1));
      Must(trainer->Step());
      EXPECT_EQ(Stored(batch), batch < 20 ? -3 : -1);
    }
    Must(trainer->FinishThread());
  });
  EXPECT_EQ(Steps(), 30);
  trainer->Abort("its peer never came");
  EXPECT_ERROR(
      Start(0, 1, {.mode = Mode::kHalfAsync, .timeout = milliseconds(500), .threads = 2})->Step(),
      kDeadlineExceeded, "1 of 2 threads");
}

TEST_P(Trainers, GeoExchangesTheMeanChangeEveryFewSteps) {
  const auto first = Start(0, 2, {.mode = Mode::kGeo, .geo_steps = 2});
  const auto second = Start(1, 2, {.mode = Mode::kGeo, .geo_steps = 2});
  for (int step = 1; step <= 2; ++step) {
    Must(Push(*first, 1, 1));
    Must(Push(*second, 1, 3));
    EXPECT_EQ(Pull(*first, "emb", {1, 2})[0], -step);
    EXPECT_EQ(Must(store().Size("emb")), 0);
    Must(first->Step());
    Must(second->Step());
  }
  EXPECT_EQ(Must(store().Size("emb")), 1);
  EXPECT_EQ(Pull(*second, "emb", {1})[0], -4);
  EXPECT_EQ(Pull(*first, "emb", {1})[0], -1);
  Must(first->Recv());
  EXPECT_EQ(Pull(*first, "emb", {1})[0], -4);
}

TEST_P(Trainers, GeoKeepsOptimizerStateThroughEarlyExchanges) {
  const VariableSpec spec{2, Adagrad{.lr = 0.1}, Constant{1}};
  const SparseVariable direct = Create("direct", spec);
  const auto trainer =
      Start(0, 1, {.mode = Mode::kGeo, .geo_steps = 1000, .geo_memory_bytes = 2000});
  const SparseVariable copied = Must(trainer->CreateSparse("copied", spec));
  std::mt19937_64 random(Seed());
  for (int step = 0; step < 50; ++step) {
    const Keys keys = KeyRange(random() % 40, 10);
    const Floats gradients = RandomFloats(random, 20);
    Must(direct.Push(keys, gradients));
    Must(copied.Push(keys, gradients));
  }
  EXPECT_GT(Must(store().Size("copied")), 0);
  Must(trainer->Stop());
  EXPECT_THAT(
      Pull(store(), "copied", KeyRange(0, 50)),
      testing::Pointwise(testing::FloatNear(1e-5), Pull(store(), "direct", KeyRange(0, 50))));
}

TEST_P(Trainers, AllStartFromTheFirstRanksParameters) {
  InThreads(2, [&](size_t rank) {
    const auto trainer = Start(rank, 2, {Mode::kGeo});
    Must(trainer->CreateDense("w", {1500}, Floats(1500, 0), SGD{}));
    EXPECT_EQ(Must(trainer->PullDense()).at("w").size(), 1500);
    Communicator::DenseValues values{{"w", Floats(1500, 5.0F + rank)}};
    Must(trainer->InitParams(values));
    EXPECT_EQ(values["w"], Floats(1500, 5));
    EXPECT_EQ(Must(trainer->PullDense()), values);
    values["nothing"] = {};
    EXPECT_ERROR(trainer->InitParams(values), kNotFound, "nothing");
    if (rank == 0) Must(trainer->PushSparseParam("emb", Floats{7, 8}));
  });
  EXPECT_THAT(Pull(store(), "emb", {0, 1, 2}), ElementsAre(7, 8, 0));
}

TEST_P(Trainers, CollectivesLeaveOutThoseWhoLeft) {
  InThreads(3, [&](size_t rank) {
    const auto group = Must(Group::Join(store(), {.rank = static_cast<uint32_t>(rank), .size = 3}));
    for (const auto& [reduction, expected] :
         {std::pair(Reduction::kSum, 6), {Reduction::kMin, 1}, {Reduction::kMax, 3}}) {
      std::array values{1.0 + static_cast<double>(rank)};
      Must(group->AllReduce(values, reduction));
      EXPECT_EQ(values[0], expected);
    }
    if (rank == 1) return;
    EXPECT_THAT(Must(group->AllGather(std::to_string(rank), {})),
                ElementsAre("0", std::nullopt, "2"));
  });
}

TEST_P(Trainers, EvenALongWaitEndsForARankThatNeverJoinsOrAtLeave) {
  const auto alone = Must(Group::Join(store(), {.size = 2, .timeout = milliseconds(500)}));
  EXPECT_ERROR(alone->Barrier(std::chrono::hours(1)), kDeadlineExceeded, "rank 1", "did not join");
  const auto listener = Must(Group::Join(store(), {}));
  auto listening =
      std::async(std::launch::async, [&] { return listener->Receive(std::chrono::hours(1)); });
  Must(listener->Leave());
  EXPECT_ERROR(listening.get(), kFailedPrecondition, "left");
}

TEST_P(Trainers, MessagesArriveInOrderThroughABoundedMailbox) {
  const auto sender = Must(Group::Join(store(), {.rank = 0, .size = 2}));
  const auto receiver = Must(Group::Join(store(), {.rank = 1, .size = 2}));
  EXPECT_ERROR(receiver->Receive(milliseconds(0)), kDeadlineExceeded, "message");
  EXPECT_ERROR(sender->Send(2, 0, ""), kInvalidArgument, "rank 2");
  std::atomic<int> sent = 0;
  InThreads(2, [&](size_t rank) {
    for (int tag = 0; tag < 8; ++tag) {
      if (rank == 0) {
        Must(sender->Send(1, tag, std::string(kMaxGroupMessageBytes, 'x')));
        ++sent;
        continue;
      }
      EXPECT_LE(sent, tag + 3);
      const Message message = Must(receiver->Receive({}));
      EXPECT_EQ(std::tuple(message.sender, message.tag, message.data.size()),
                std::tuple(0, tag, kMaxGroupMessageBytes));
    }
  });
  Must(receiver->Leave());
  EXPECT_ERROR(sender->Send(1, 0, ""), kFailedPrecondition, "rank 1", "left");
}

TEST(Communicator, LogsAFinalFlushThatFailsInItsDestructor) {
  ServerProcess server({});
  const auto client = Must(Client::Connect(server.address(), {milliseconds(1500)}));
  auto trainer =
      Must(Communicator::Open(*client, {.mode = Mode::kHalfAsync, .rank = 0, .world_size = 1}));
  Must(trainer->Start());
  Must(Must(trainer->CreateSparse("emb", PlainSgd(1))).Push(Keys{1}, Floats{1}));
  server.Kill();
  std::vector<std::string> logged;
  SetLogCallback([&](LogLevel, std::string_view message) { logged.emplace_back(message); });
  trainer.reset();
  SetLogCallback(nullptr);
  EXPECT_THAT(logged, ElementsAre(testing::HasSubstr(server.address())));
}

TEST(SyncServer, RemembersStepsAndDeparturesAcrossRestarts) {
  const TempDir dir;
  ServerGroup servers(dir.path(), 2, {"--memory", "32MiB"});
  const auto client = Must(Client::Connect(servers.addresses()));
  Must(client->CreateSparse("emb", PlainSgd(1)));
  const Keys keys = KeyRange(0, 20);
  std::vector<std::unique_ptr<Communicator>> trainers;
  for (uint32_t rank = 0; rank < 3; ++rank) {
    Must(trainers.emplace_back(Must(Communicator::Open(*client, {.rank = rank, .world_size = 3})))
             ->Start());
  }
  Must(trainers[2]->Stop());
  const auto step = [&](size_t rank) {
    Must(SparseVariable(*trainers[rank], "emb").Push(keys, Floats(20, 1.0F + 2.0F * rank)));
    Must(trainers[rank]->Step());
  };
  for (int round = 0; round < 4; ++round) {
    auto waiting = std::async(std::launch::async, step, 0);
    // A clean stop leaves the group in a recovery point, and a kill leaves it in the log.
    round < 2 ? servers[round % 2].Kill() : servers[round % 2].Stop();
    servers[round % 2].Start();
    step(1);
    waiting.get();
  }
  EXPECT_EQ(Pull(*client, "emb", keys), Floats(20, -8));
}

TEST(SyncServer, HoldsNoThreadForAWaitingTrainer) {
  constexpr uint32_t kTrainers = 100;
  const ServerProcess server({});
  const auto client = Must(Client::Connect(server.address()));
  const auto threads = [&] {
    const std::filesystem::directory_iterator tasks(
        fmt::format("/proc/{}/task", server.process().pid()));
    return std::distance(begin(tasks), end(tasks));
  };
  std::vector<std::unique_ptr<Communicator>> trainers;
  for (uint32_t rank = 0; rank < kTrainers; ++rank) {
    Must(trainers
             .emplace_back(
                 Must(Communicator::Open(*client, {.rank = rank, .world_size = kTrainers})))
             ->Start());
  }
  InThreads(kTrainers, [&](size_t rank) {
    // Rank 0 waits for mail that never comes, which gives the others time to wait in Step.
    if (rank == 0) {
      EXPECT_ERROR(Must(trainers[0]->Trainers())->Receive(milliseconds(1500)), kDeadlineExceeded);
      // The streams that carried the steps hold threads until they are closed for being idle.
      EXPECT_TRUE(Eventually([&] { return threads() < 70; }));
    }
    Must(trainers[rank]->Step());
  });
}

}  // namespace
}  // namespace sparsekv
