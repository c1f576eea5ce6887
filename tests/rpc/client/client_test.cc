// Tests a client against wrong addresses, servers that are down or have lost writes, and save
// roots.
#include <csignal>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using testing::Each;

Client::Options Impatient() { return {std::chrono::milliseconds(1500)}; }

TEST(Client, PutsAddressesRightOrRefusesThem) {
  const TempDir dir;
  ServerGroup servers(dir.path(), 2, {});
  const std::string first = servers[0].address();
  const std::string second = servers[1].address();
  Must(Must(Must(Client::Connect(second + ", " + first))->CreateSparse("emb", PlainSgd(1)))
           .Push(KeyRange(0, 50), Floats(50, 1)));
  EXPECT_THAT(Pull(*Must(Client::Connect("grpc://" + servers.addresses())), "emb", KeyRange(0, 50)),
              Each(-1));
  EXPECT_ERROR(Client::Connect(first), kInvalidArgument, first, "one of 2 servers");
  EXPECT_ERROR(Client::Connect(second + "," + second), kInvalidArgument, "both server 1");
  for (const char* bad : {"", "localhost", "localhost:port", "localhost:70700", "unix:/tmp/x:1"}) {
    EXPECT_ERROR(Client::Connect(bad), kInvalidArgument, "not HOST:PORT");
  }
}

TEST(Client, NamesAServerThatIsFrozenOrGone) {
  const TempDir dir;
  ServerGroup servers(dir.path(), 2, {});
  const auto client = Must(Client::Connect(servers.addresses(), Impatient()));
  const SparseVariable emb = Must(client->CreateSparse("emb", PlainSgd(1)));
  const std::string name = "server 1 at " + servers[1].address();
  Floats rows(50);
  Must(emb.Push(KeyRange(0, 50), rows));

  servers[1].process().Signal(SIGSTOP);
  ASSERT_TRUE(Eventually([&] {
    return ReadFile(fmt::format("/proc/{}/status", servers[1].process().pid())).find("(stopped)") !=
           std::string::npos;
  }));
  EXPECT_ERROR(emb.Push(KeyRange(0, 50), rows), kDeadlineExceeded, name, "only some servers");
  servers[1].Kill();
  EXPECT_ERROR(emb.Pull(KeyRange(0, 50), rows), kUnavailable, name,
               "could not connect within 1.5 s");
  EXPECT_ERROR(client->SaveAll("save"), kUnavailable, name);
  EXPECT_ERROR(Client::Connect(servers.addresses(), Impatient()), kUnavailable,
               servers[1].address());
  servers[1].Start();
  EXPECT_TRUE(Eventually([&] { return emb.Pull(KeyRange(0, 50), rows).ok(); }));
}

TEST(Client, WaitsForAServerThatStartsLater) {
  ServerProcess server({});
  server.Stop();
  auto client = std::async(std::launch::async,
                           [address = server.address()] { return Client::Connect(address); });
  server.Start();
  EXPECT_TRUE(Must(Must(client.get())->Stats()).variables.empty());
}

TEST(Client, ForgetsTheSpecOfAVariableThatItFindsDropped) {
  const ServerProcess server({});
  const auto client = Must(Client::Connect(server.address()));
  Must(Must(client->CreateSparse("emb", PlainSgd(1))).Push(Keys{1}, Floats{1}));
  Must(Must(Client::Connect(server.address()))->Drop("emb"));
  EXPECT_ERROR(client->FindSchema("emb", Store::Lookup::kFresh), kNotFound, "emb");
  EXPECT_EQ(Must(client->FindSchema("emb", Store::Lookup::kCacheOnly)), nullptr);
}

TEST(Client, IgnoresProxySettings) {
  ServerProcess server({});
  ServerProcess proxy({});
  proxy.Stop();
  setenv("http_proxy", ("http://" + proxy.address()).c_str(), 1);
  const Outcome outcome = RunSparsekv({"inspect", "grpc://" + server.address(), "--timeout", "20"});
  unsetenv("http_proxy");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST(Client, NoticesLostWritesUntilItLoadsASave) {
  for (const std::string durability : {"none", "log"}) {
    const TempDir dir;
    ServerProcess server(
        {"--dir", dir / "data", "--durability", durability, "--save-root", dir.path()});
    const auto client = Must(Client::Connect(server.address()));
    const SparseVariable emb = Must(client->CreateSparse("emb", PlainSgd(1)));
    Must(emb.Push(Keys{1}, Floats{1}));
    server.Stop();
    server.Start();
    Must(client->SaveAll("save"));
    Must(emb.Push(Keys{1}, Floats{1}));
    server.Kill();
    if (durability == "log") std::filesystem::remove_all(dir / "data");
    server.Start();

    // Another client's writes move the server's position past that of the lost write.
    const auto newcomer = Must(Client::Connect(server.address()));
    for (int i = 0; i < 5; ++i)
      Must(Must(newcomer->CreateSparse("emb", PlainSgd(1))).Push(Keys{2}, Floats{1}));
    Floats row(1);
    EXPECT_ERROR(emb.Push(Keys{1}, row), kDataLoss, server.address(), "has lost rows");
    EXPECT_ERROR(emb.Pull(Keys{1}, row), kDataLoss, "has lost rows");
    EXPECT_ERROR(client->SaveAll("save"), kDataLoss, "has lost rows");
    Must(client->LoadAll("save"));
    Must(emb.Push(Keys{1}, Floats{1}));
    EXPECT_THAT(Pull(*client, "emb", {1}), Each(-2));
  }
}

TEST(Client, CarriesOnThroughACleanRestartWithoutALog) {
  const TempDir dir;
  ServerProcess server({"--dir", dir / "data", "--durability", "none"});
  const auto client = Must(Client::Connect(server.address()));
  // Wide enough to go as a stream.
  const SparseVariable emb = Must(client->CreateSparse("emb", PlainSgd(1024)));
  std::atomic<int> pushes = 0;
  std::atomic<bool> restarting = true;
  auto trainer = std::async(std::launch::async, [&] {
    for (; restarting; ++pushes) Must(emb.Push(KeyRange(0, 1000), Floats(1'024'000, 1)));
  });
  const std::shared_ptr<void> on_exit(nullptr, [&](void*) { restarting = false; });
  for (int round = 0; round < 3; ++round) {
    const int before = pushes;
    ASSERT_TRUE(Eventually([&] { return pushes > before + 1; }));
    server.Stop();
    server.Start();
  }
  restarting = false;
  trainer.get();
  EXPECT_THAT(Pull(*client, "emb", {0, 999}), Each(-pushes));
}

TEST(Client, MovesAGibibyteInOneCall) {
  if (Rounds(0, 1) == 0) GTEST_SKIP() << "needs 5 GiB of memory; ./dev torture runs it";
  const TempDir dir;
  ServerProcess server({"--dir", dir / "data", "--memory", "256MiB"});
  const auto client = Must(Client::Connect(server.address(), {std::chrono::minutes(5)}));
  const Keys keys = KeyRange(0, kGiB / 4096);
  std::mt19937_64 random(1);
  const Floats rows = RandomFloats(random, keys.size() * 1024);
  Must(Must(client->CreateSparse("emb", PlainSgd(1024))).Add(keys, rows));
  EXPECT_TRUE(Pull(*client, "emb", keys) == rows);
}

TEST(SaveRoot, ConfinesSavesAndLoads) {
  const TempDir root;
  const TempDir outside;
  ServerProcess server({"--save-root", root.path()});
  const auto client = Must(Client::Connect(server.address()));
  Must(Must(client->CreateSparse("emb", PlainSgd(1))).Push(Keys{1}, Floats{1}));
  std::filesystem::create_directory_symlink(outside.path(), root / "link");
  for (const std::string& path :
       {outside / "save", "../" + outside.path().filename().native(), std::string("link/save"),
        std::string("missing/../link/save"), root.path().native() + "-sibling"}) {
    EXPECT_ERROR(client->SaveAll(path), kPermissionDenied, "--save-root") << path;
    EXPECT_ERROR(client->LoadAll(path), kPermissionDenied, "--save-root") << path;
  }
  std::filesystem::create_directory_symlink(outside / "unmade", root / "dangling");
  EXPECT_FALSE(client->SaveAll("dangling").ok());
  EXPECT_TRUE(std::filesystem::is_empty(outside.path()));

  Must(client->SaveAll("a/b"));
  for (const std::string& name : Must(Files().List(root / "a/b"))) {
    const Path file = root.path() / "a/b" / name;
    std::filesystem::rename(file, outside / name);
    std::filesystem::create_symlink(outside / name, file);
    EXPECT_ERROR(client->LoadAll(root / "a/b"), kPermissionDenied, name);
    std::filesystem::rename(outside / name, file);
  }
  Must(client->LoadAll(root / "a/b"));
}

TEST(SaveRoot, MustBeSharedByAllServers) {
  const std::array<TempDir, 2> roots;
  ServerProcess first({"--index", "0", "--count", "2", "--save-root", roots[0].path()});
  ServerProcess second({"--index", "1", "--count", "2", "--save-root", roots[1].path()});
  const auto client = Must(Client::Connect(first.address() + "," + second.address()));
  Must(Must(client->CreateSparse("emb", PlainSgd(1))).Push(KeyRange(0, 50), Floats(50, 1)));
  EXPECT_ERROR(client->SaveAll("save"), kFailedPrecondition, second.address(),
               "do not share the directory");
  EXPECT_TRUE(std::filesystem::is_empty(roots[0] / "save"));
  EXPECT_TRUE(std::filesystem::is_empty(roots[1].path()));
}

}  // namespace
}  // namespace sparsekv
