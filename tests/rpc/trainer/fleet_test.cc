// A whole job in one process, so that the sanitizers see the servers' threads too.
#include <sstream>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using testing::ElementsAre;

TEST(Fleet, ServersAndWorkersRunOneProgram) {
  const TempDir dir;
  Role job{.workers = 2, .servers_take_part = true, .token = "secret"};
  for (int i = 0; i < 2; ++i) job.servers.push_back(ServerProcess({}).address());
  InThreads(4, [&](size_t process) {
    Role role = job;
    role.is_server = process >= 2;
    role.index = process % 2;
    const auto fleet = Fleet::Init(role, {});
    if (role.is_server) {
      Must(fleet->InitServer({.memory_bytes = 32 * kMiB},
                             {.listen = "", .save_root = dir.path(), .metrics = "127.0.0.1:0"}));
    }
    EXPECT_THAT(
        Must(Must(fleet->Members(Fleet::World::kAll))->AllGather(std::to_string(process), {})),
        ElementsAre("0", "1", "2", "3"));
    if (role.is_server) {
      EXPECT_ERROR(fleet->InitWorker({}), kInvalidArgument, "not one of the workers");
      Must(fleet->RunServer());
      Must(Must(fleet->Members(Fleet::World::kAll))->Barrier());
    } else {
      const auto trainer = Must(fleet->InitWorker({Communicator::Mode::kAsync}));
      const SparseVariable emb = Must(trainer->CreateSparse("emb", PlainSgd(1)));
      Must(emb.Push(KeyRange(0, 50), Floats(50, 1)));
      Must(fleet->SaveModel("save", {}));
      Must(emb.Push(KeyRange(0, 50), Floats(50, 1)));
      Must(fleet->InitModel("save"));
      EXPECT_EQ(Pull(*trainer, "emb", KeyRange(0, 50)), Floats(50, -2));
      EXPECT_ERROR(fleet->InitModel("nothing"), kInternal, "nothing");
    }
    Must(fleet->Stop());
  });
}

TEST(Fleet, AServerListensBeforeItOpensItsStore) {
  const TempDir dir;
  const ServerProcess other({});
  const auto fleet = Fleet::Init({.is_server = true, .servers = {other.address()}}, {});
  EXPECT_ERROR(fleet->InitServer({.dir = dir / "data"}, {.listen = ""}), kUnavailable,
               "port is in use");
  EXPECT_TRUE(std::filesystem::is_empty(dir.path()));
}

TEST(Fleet, ServersOnOneMachineShareTheDefaultBudget) {
  const auto total_budget = [](uint32_t count) {
    Role role{.is_server = true};
    std::string addresses;
    {
      std::vector<std::unique_ptr<ServerProcess>> port_holders;
      for (uint32_t i = 0; i < count; ++i) {
        port_holders.push_back(std::make_unique<ServerProcess>(Arguments()));
        role.servers.push_back(port_holders.back()->address());
        addresses += (i == 0 ? "" : ",") + role.servers.back();
      }
    }
    std::vector<std::unique_ptr<Fleet>> servers;
    for (; role.index < count; ++role.index)
      Must(servers.emplace_back(Fleet::Init(role, {}))->InitServer({}, {.listen = ""}));
    return Must(Must(Client::Connect(addresses))->Stats()).budget_bytes;
  };
  EXPECT_NEAR(total_budget(3), total_budget(1), kMiB);
}

TEST(Fleet, SharesOutFilesAndPrinting) {
  const std::vector<std::string> files{"a", "b", "c", "d", "e"};
  std::ostringstream printed;
  for (uint32_t rank = 0; rank < 3; ++rank) {
    const Role role{.index = rank, .workers = 3};
    role.PrintOnRank(printed, testing::PrintToString(role.FileShard(files)), rank);
    role.PrintOnRank(printed, "never", rank + 1);
  }
  EXPECT_EQ(printed.str(), "{ \"a\", \"b\" }\n{ \"c\", \"d\" }\n{ \"e\" }\n");
}

}  // namespace
}  // namespace sparsekv
