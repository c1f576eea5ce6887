// Kills each of three servers, or the client, at each step of each change and of a save. A fresh
// client must then find all of the change or none of it.
#include "engine/job/coordinator.h"
#include "rpc/client/cluster.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using std::chrono::milliseconds;

constexpr size_t kServers = 3;
constexpr size_t kClient = kServers;  // As a victim.

// Real servers, reached by a client that dies before its n-th command. Commands go out one by one,
// so that death can also come between two servers' parts of a phase.
class DyingClient final : public Participants {
 public:
  DyingClient(const std::string& addresses, size_t commands_left, std::function<void()> at_death,
              milliseconds lease)
      : cluster_(Must(Cluster::Connect(addresses, {}))),
        commands_left_(commands_left),
        at_death_(std::move(at_death)),
        lease_(lease) {}

  size_t count() const override { return cluster_->count(); }
  std::string name(size_t server) const override { return cluster_->name(server); }
  milliseconds timeout() const override { return cluster_->timeout(); }
  milliseconds lease() const override { return lease_; }
  StatusOr<std::vector<Standing>> Greet(std::span<const Evidence> evidence) override {
    if (dead) return Unavailable("the client is dead");
    return cluster_->Greet(evidence);
  }
  StatusOr<std::vector<PhaseReply>> RunPhase(const View& view,
                                             std::vector<PhaseRequest> requests) override {
    std::vector<PhaseReply> replies;
    for (PhaseRequest& request : requests) {
      if (request.command && commands_left_-- == 0) at_death_();
      if (dead) return Unavailable("the client is dead");
      ASSIGN_OR_RETURN(auto reply, cluster_->RunPhase(view, {std::move(request)}));
      replies.push_back(std::move(reply[0]));
    }
    return replies;
  }

  // Once it is set, nothing more reaches a server, not even the end of a job.
  std::atomic<bool> dead = false;

 private:
  const std::unique_ptr<Cluster> cluster_;
  size_t commands_left_;  // Only one thread at a time sends commands.
  const std::function<void()> at_death_;
  const milliseconds lease_;
};

struct Operation {
  std::string name;
  // `save` is a directory to write to, and `other` a save of other rows.
  std::function<Status(Coordinator&, const std::string& save, const std::string& other)> run;
};

void PrintTo(const Operation& operation, std::ostream* out) { *out << operation.name; }

std::vector<Operation> Operations() {
  return {
      {"Create",
       [](Coordinator& client, auto&, auto&) { return client.Create("new", PlainSgd(3), {}); }},
      {"Drop", [](Coordinator& client, auto&, auto&) { return client.Drop("emb"); }},
      {"ConfigureRate",
       [](Coordinator& client, auto&, auto&) {
         return client.Configure("emb", {.optimizer = SGD{.lr = 0.5}});
       }},
      {"ConfigureColumns", [](Coordinator& client, auto&,
                              auto&) { return client.Configure("emb", {.optimizer = Adagrad{}}); }},
      {"Load",
       [](Coordinator& client, auto&, const std::string& other) {
         return client.Load(std::nullopt, other, {}).status();
       }},
      {"Save",
       [](Coordinator& client, const std::string& save, auto&) -> Status {
         ASSIGN_OR_RETURN(auto pending, client.StartSave(std::nullopt, save, {}));
         return pending.get().status();
       }},
  };
}

// Who dies. A client's death is always final, and a server is started again at once.
struct Victims {
  std::string name;
  size_t victim;
  // Whether the client dies with the server, and so leaves the change for others to finish.
  bool with_client = false;
  // A quick run skips the victims that are most like another.
  bool only_in_torture = false;
};

void PrintTo(const Victims& victims, std::ostream* out) { *out << victims.name; }

// The same in every kind of run, since CTest lists the tests once and keeps that list.
std::vector<Victims> AllVictims() {
  return {
      {.name = "Server0", .victim = 0},
      {.name = "Client", .victim = kClient, .with_client = true},
      {.name = "Server2AndClient", .victim = 2, .with_client = true},
      {.name = "Server1", .victim = 1, .only_in_torture = true},
      {.name = "Server2", .victim = 2, .only_in_torture = true},
      {.name = "Server0AndClient", .victim = 0, .with_client = true, .only_in_torture = true},
      {.name = "Server1AndClient", .victim = 1, .with_client = true, .only_in_torture = true},
  };
}

class KillSweep : public testing::TestWithParam<std::tuple<Operation, Victims>> {
 protected:
  // What the store and the save hold.
  using State = std::pair<StoreImage, StoreImage>;

  KillSweep() {
    const auto client = Connect();
    const SparseVariable emb = Must(client->CreateSparse("emb", PlainSgd(2)));
    Must(emb.Assign(KeyRange(100, 50), Floats(100, 7)));
    Must(client->SaveAll(other_));
    Must(emb.Assign(KeyRange(0, 120), Floats(240, 1)));
    Must(client->SaveAll(start_));
  }

  std::unique_ptr<Client> Connect() { return Must(Client::Connect(servers_.addresses(), {})); }

  // Returns the state before the operation.
  State Reset() {
    const auto client = Connect();
    if (client->Spec("new").ok()) Must(client->Drop("new"));
    Must(client->LoadAll(start_));
    save_ = dir_ / fmt::format("save-{}", ++saves_);
    std::filesystem::copy(other_, save_);
    return Observe(*client);
  }

  State Observe(Store& client) {
    // Fetching the spec fails if the servers' specs differ, or only some have the variable.
    for (const char* name : {"emb", "new"}) {
      size_t holders = 0;
      for (size_t server = 0; server < kServers; ++server) {
        ScanCursor cursor{.position = UINT64_MAX / kServers * server + UINT64_MAX / 100};
        holders += client.Scan(name, {}, cursor).ok() ? 1 : 0;
      }
      EXPECT_EQ(holders, client.FindSchema(name, Store::Lookup::kFresh).ok() ? kServers : 0);
    }
    return {Image(client), ImageOfSave(save_)};
  }

  // Returns the operation's outcome, or nothing if it has fewer steps than that.
  std::optional<Status> RunAndKillAt(size_t step) {
    const auto& [operation, victims] = GetParam();
    bool killed = false;
    std::optional<DyingClient> link;
    const auto kill = [&] {
      killed = true;
      link->dead = victims.with_client;
      if (victims.victim == kClient) return;
      // A server dies with the thread that started it, and a save's last steps have their own.
      servers_[victims.victim].Kill();
      restart_.set_value();
    };
    // A quick run cannot wait out the real lease at every step.
    link.emplace(servers_.addresses(), step, kill,
                 milliseconds(victims.with_client ? Rounds(250, 5000) : 5000));
    restart_ = {};
    auto restart = restart_.get_future();
    auto outcome = std::async(std::launch::async, [&] {
      Coordinator client(*link);
      const Status status = operation.run(client, save_, other_);
      if (!killed || victims.victim == kClient) restart_.set_value();
      return status;
    });
    restart.wait();
    if (killed && victims.victim != kClient) servers_[victims.victim].Start();
    const Status status = outcome.get();
    EXPECT_TRUE(killed || status.ok()) << status;
    return killed ? std::optional(status) : std::nullopt;
  }

  TempDir dir_;
  const std::string start_ = dir_ / "start";
  const std::string other_ = dir_ / "other";
  std::string save_;
  int saves_ = 0;
  ServerGroup servers_{dir_.path(), kServers, {"--memory", "32MiB"}};
  std::promise<void> restart_;
};

TEST_P(KillSweep, LeavesAllOfAChangeOrNone) {
  const auto& [operation, victims] = GetParam();
  if (victims.only_in_torture && Rounds(0, 1) == 0) GTEST_SKIP() << "./dev torture runs this";
  const State before = Reset();
  ASSERT_FALSE(RunAndKillAt(SIZE_MAX));
  const State after = Observe(*Connect());
  ASSERT_NE(before, after);

  size_t done = 0;
  size_t step = 0;
  std::chrono::duration<double> longest{};
  for (; !HasFailure(); ++step) {
    SCOPED_TRACE(fmt::format("step {}", step));
    ASSERT_EQ(Reset(), before);
    const std::optional<Status> outcome = RunAndKillAt(step);
    if (!outcome) break;
    const auto start = std::chrono::steady_clock::now();
    const auto fresh = Connect();
    const State found = Observe(*fresh);
    // Nothing may stay held: this write goes to every server, and the drop needs a cut.
    Must(Must(fresh->CreateSparse("probe", PlainSgd(1))).Push(Keys{1}, Floats{1}));
    Must(fresh->Drop("probe"));
    longest = std::max<decltype(longest)>(longest, std::chrono::steady_clock::now() - start);
    EXPECT_TRUE(found == after || (found == before && !outcome->ok())) << *outcome;
    // A live client sees a change through. A save cannot go back to the instant that it showed.
    EXPECT_TRUE(outcome->ok() || victims.with_client || operation.name == "Save") << *outcome;
    EXPECT_EQ(Observe(*fresh), found);
    done += found == after ? 1 : 0;
  }
  EXPECT_GT(done, 0);
  fmt::print("{} steps, done after {}; a fresh client waited {:.2f} s at most\n", step, done,
             longest.count());
}

INSTANTIATE_TEST_SUITE_P(Of, KillSweep,
                         testing::Combine(testing::ValuesIn(Operations()),
                                          testing::ValuesIn(AllVictims())),
                         [](const auto& info) {
                           return std::get<0>(info.param).name + std::get<1>(info.param).name;
                         });

}  // namespace
}  // namespace sparsekv
