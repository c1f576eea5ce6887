// Clients and trainers while a server takes several times their timeout to recover.
#include <csignal>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using Clock = std::chrono::steady_clock;
using Mode = Communicator::Mode;
using std::chrono::milliseconds;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;

constexpr milliseconds kTimeout{3000};
// The log has at least this many records, and a recovery advances with each.
constexpr int kRecords = 40;
constexpr milliseconds kSlowPause = 3 * kTimeout / kRecords;

template <typename Work>
auto InBackground(Work work) {
  return std::async(std::launch::async, std::move(work));
}

// Two servers, of which one crashes and then recovers slowly.
class SlowRecovery : public testing::Test {
 protected:
  SlowRecovery() {
    SetLogCallback([this](LogLevel, std::string_view message) { logged_.emplace_back(message); });
    const auto client = Must(Client::Connect(addresses_));
    Must(client->CreateSparse("emb", PlainSgd(1)));
    const SparseVariable filler = Must(client->CreateSparse("filler", PlainSgd(1)));
    for (int i = 0; i < kRecords; ++i) Must(filler.Push(keys_, ones_));
  }
  ~SlowRecovery() override { SetLogCallback(nullptr); }

  std::unique_ptr<Client> Connect() { return Must(Client::Connect(addresses_, {kTimeout})); }

  // Kills the server, and starts it again without waiting.
  void Crash(size_t index, milliseconds pause = kSlowPause) {
    servers_[index].Kill();
    restarted_.reset();
    restarted_.emplace(
        Arguments{SPARSEKV_COMMAND, "serve", "--listen", servers_[index].address(), "--dir",
                  dir_ / fmt::format("server-{}-of-2", index), "--save-root", dir_.path(),
                  "--index", std::to_string(index), "--count", "2", "--memory", "64MiB",
                  "--test-recovery-pause-ms", std::to_string(pause.count())},
        dir_ / "log");
    restarted_at_ = Clock::now();
  }

  void ExpectLongRecovery() {
    EXPECT_THAT(restarted_->ReadLine().value_or(""), HasSubstr("listening on"));
    const std::chrono::duration<double> time = Clock::now() - restarted_at_;
    EXPECT_GE(time, 3 * kTimeout);
    fmt::print("a recovery of {:.1f} s, with a timeout of {} ms\n", time.count(), kTimeout.count());
  }

  std::unique_ptr<Communicator> Start(Store& store, uint32_t rank, Mode mode) {
    auto trainer = Must(Communicator::Open(store, {.mode = mode, .rank = rank, .world_size = 2}));
    Must(trainer->Start());
    return trainer;
  }

  const Keys keys_ = KeyRange(0, 50);
  const Floats ones_ = Floats(50, 1);
  TempDir dir_;
  ServerGroup servers_{dir_.path(), 2, {"--memory", "64MiB"}};
  const std::string addresses_ = servers_.addresses();
  std::optional<Process> restarted_;
  Clock::time_point restarted_at_;
  std::vector<std::string> logged_;  // Read it only after the callback has been removed.
};

TEST_F(SlowRecovery, FailsNoCall) {
  const auto client = Connect();
  const SparseVariable emb(*client, "emb");
  // Wide enough to go as a stream, and to be read in more pieces than are in flight at once.
  const SparseVariable wide = Must(client->CreateSparse("wide", PlainSgd(1024)));
  Crash(1);
  auto connect = InBackground([&] { return Connect(); });
  auto read = InBackground([&] { return Pull(*client, "wide", KeyRange(1000, 6000)); });
  auto write = InBackground([&] { return emb.Push(keys_, ones_); });
  auto stream = InBackground([&] { return wide.Push(KeyRange(0, 1000), Floats(1'024'000, 1)); });
  auto save = InBackground([&] { return client->SaveAll("save").status(); });
  ExpectLongRecovery();
  EXPECT_EQ(write.get(), OkStatus());
  EXPECT_EQ(stream.get(), OkStatus());
  EXPECT_EQ(save.get(), OkStatus());
  EXPECT_TRUE(read.get() == Floats(6'144'000, 0));
  EXPECT_THAT(Pull(*connect.get(), "emb", keys_), Each(-1));
  EXPECT_THAT(Pull(*client, "wide", keys_), Each(-1));
  SetLogCallback(nullptr);
  EXPECT_THAT(logged_, Contains(HasSubstr(servers_[1].address() + ", which is recovering")));
  EXPECT_THAT(ReadFile(dir_ / "log"), HasSubstr("recovering"));
}

class TrainersInSlowRecovery : public SlowRecovery,
                               public testing::WithParamInterface<std::tuple<Mode, size_t>> {};

INSTANTIATE_TEST_SUITE_P(With, TrainersInSlowRecovery,
                         testing::Combine(testing::Values(Mode::kSync, Mode::kAsync),
                                          testing::Values(0, 1)),
                         [](const auto& info) {
                           return fmt::format(
                               "{}AndServer{}",
                               std::get<Mode>(info.param) == Mode::kSync ? "Sync" : "Async",
                               std::get<size_t>(info.param));
                         });

TEST_P(TrainersInSlowRecovery, CarryOn) {
  const Mode mode = std::get<Mode>(GetParam());
  const std::array clients{Connect(), Connect()};
  const std::array trainers{Start(*clients[0], 0, mode), Start(*clients[1], 1, mode)};
  const auto train = [&](size_t rank, int steps) {
    return InBackground([&, rank, steps] {
      for (int step = 0; step < steps; ++step) {
        Pull(*trainers[rank], "emb", keys_);
        Must(SparseVariable(*trainers[rank], "emb").Push(keys_, ones_));
        Must(trainers[rank]->Step());
      }
    });
  };
  // In sync mode, the crash comes while the first trainer is ahead of the second, and waits for it.
  auto first = train(0, 10);
  train(1, 2).get();
  Crash(std::get<size_t>(GetParam()));
  auto second = train(1, 8);
  ExpectLongRecovery();
  first.get();
  second.get();
  for (const auto& trainer : trainers) EXPECT_EQ(trainer->Stop(), OkStatus());
  EXPECT_THAT(Pull(*clients[0], "emb", keys_), Each(mode == Mode::kSync ? -10 : -20));
}

// Groups meet at server 0, so the waiting calls never reach server 1, which is the one that
// recovers.
TEST_F(SlowRecovery, FailsNobodyWhoWaitsForAMemberThatItHoldsUp) {
  const std::array clients{Connect(), Connect()};
  const auto join = [](Store& store, const std::string& name, uint32_t rank) {
    return Must(Group::Join(store, {.name = name, .rank = rank, .size = 2, .timeout = kTimeout}));
  };
  const auto waiting = join(*clients[0], "joined", 0);
  const auto held_up = join(*clients[1], "joined", 1);
  const auto early = join(*clients[0], "unjoined", 0);
  const auto threads = Must(Communicator::Open(
      *clients[1], {.mode = Mode::kHalfAsync, .rank = 0, .world_size = 1, .threads = 2}));
  Must(threads->Start());
  Crash(1);
  auto barrier = InBackground([&] { return waiting->Barrier(); });
  auto mail = InBackground([&] { return waiting->Receive({}).status(); });
  auto first_barrier = InBackground([&] { return early->Barrier(); });
  auto step = InBackground([&] { return threads->Step(); });

  Pull(*clients[1], "emb", keys_);
  EXPECT_EQ(held_up->Barrier(), OkStatus());
  EXPECT_EQ(held_up->Send(0, 0, ""), OkStatus());
  EXPECT_EQ(join(*Connect(), "unjoined", 1)->Barrier(), OkStatus());
  EXPECT_EQ(threads->Step(), OkStatus());
  for (auto* each : {&barrier, &mail, &first_barrier, &step}) EXPECT_EQ(each->get(), OkStatus());
  ExpectLongRecovery();
}

// After a whole job has crashed, its first server recovers a group of workers that send no
// heartbeats. It must keep waiting, since new workers cannot connect until the other server is up.
TEST_F(SlowRecovery, DoesNotMakeAFleetsOtherServerGiveUpOnTheWorkers) {
  const Role worker_role{.servers = {servers_[0].address(), servers_[1].address()},
                         .servers_take_part = true};
  auto old_worker = Fleet::Init(worker_role, {kTimeout});
  Must(old_worker->Members(Fleet::World::kWorkers));
  servers_[0].Kill();
  old_worker->Abort("its server has gone");
  Crash(1);

  Role server_role = worker_role;
  server_role.is_server = true;
  const auto server = Fleet::Init(server_role, {kTimeout});
  Must(server->InitServer({.dir = dir_ / "server-0-of-2", .memory_bytes = 64 * kMiB},
                          {.listen = ""}));
  auto worker = InBackground([&] { return Fleet::Init(worker_role, {kTimeout})->Stop(); });
  EXPECT_EQ(server->RunServer(), OkStatus());
  EXPECT_EQ(worker.get(), OkStatus());
  ExpectLongRecovery();
}

TEST_F(SlowRecovery, ThatIsStuckTimesOutAndYieldsToASignal) {
  const auto client = Connect();
  Crash(1, std::chrono::hours(1));
  EXPECT_ERROR(SparseVariable(*client, "emb").Push(keys_, ones_), kUnavailable,
               servers_[1].address(), "recovery is stuck", "3 s");
  restarted_->Signal(SIGTERM);
  EXPECT_EQ(restarted_->ReadLine(), std::nullopt);
  EXPECT_EQ(restarted_->Wait(), 0);
  servers_[1].Start();
  EXPECT_THAT(Pull(*Must(Client::Connect(addresses_)), "filler", keys_), Each(-kRecords));
}

TEST_F(SlowRecovery, ThatKeepsStartingAgainHoldsNobodyForEver) {
  const auto client = Connect();
  Crash(1);
  auto stats = InBackground([&] { return client->Stats(); });
  for (int i = 0; i < 40 && stats.wait_for(kTimeout / 2) != std::future_status::ready; ++i)
    Crash(1);
  EXPECT_ERROR(stats.get(), kUnavailable, servers_[1].address(), "keeps restarting");
}

}  // namespace
}  // namespace sparsekv
