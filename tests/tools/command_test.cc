// The sparsekv command, as a user runs it.
#include <nlohmann/json.hpp>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using nlohmann::json;
using testing::HasSubstr;

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

json RunJson(const Arguments& arguments) {
  const Outcome outcome = RunSparsekv(arguments + Arguments{"--json"});
  if (outcome.status != 0) throw std::runtime_error(outcome.err);
  return json::parse(outcome.out);
}

void ExpectFailure(const Arguments& arguments, int status, const std::string& phrase) {
  const Outcome outcome = RunSparsekv(arguments);
  EXPECT_EQ(outcome.status, status) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr(phrase));
  EXPECT_EQ(outcome.out, "");
}

class Command : public testing::Test {
 protected:
  // A user clicks an item if their numbers are both even or both odd, with 10% noise. Only a model
  // of pairs of features can learn that.
  Command() {
    std::mt19937_64 random(1);
    std::string text = "user,item,label\n";
    for (int i = 0; i < 20'000; ++i) {
      const uint64_t user = random() % 50;
      const uint64_t item = random() % 50;
      text +=
          fmt::format("{},{},{:d}\n", user, item, ((user + item) % 2 == 0) != (random() % 10 == 0));
    }
    WriteFile(data_, text);
  }

  TempDir dir_;
  const std::string data_ = dir_ / "clicks $(x) 'a'.csv";
  const Arguments train_{"train", data_};
};

TEST_F(Command, FactorsLearnWhatALinearModelCannot) {
  const json result = RunJson(train_);
  EXPECT_GT(result["auc"], 0.87);
  EXPECT_LT(result["logloss"], 0.4);
  EXPECT_EQ(result["examples"], 20'000);
  EXPECT_EQ(result["held_out"], 2000);
  EXPECT_EQ(result["rows"], 100);
  EXPECT_LT(RunJson(train_ + Arguments{"--model", "lr"})["auc"], 0.56);
}

TEST_F(Command, EveryKindOfStoreGivesTheSameModel) {
  const json expected = RunJson(train_)["logloss"];
  ServerGroup servers(dir_.path(), 2, {"--test-resident-rows", "20"});
  const std::string remote = "grpc://" + servers.addresses();
  EXPECT_EQ(RunJson(train_ + Arguments{"--store", remote})["logloss"], expected);
  EXPECT_EQ(
      RunJson(train_ + Arguments{"--store", dir_ / "data", "--save", dir_ / "embedded"})["logloss"],
      expected);

  EXPECT_THAT(RunSparsekv({"save", remote, "served", "--incremental"}).err,
              HasSubstr("saved in full"));
  EXPECT_THAT(RunSparsekv({"save", remote, "served", "--incremental"}).out,
              HasSubstr("saved 0 rows"));
  EXPECT_THAT(RunSparsekv({"save", dir_ / "data", dir_ / "offline"}).out,
              HasSubstr("saved 101 rows"));
  for (const std::string& store :
       {remote, dir_ / "data", dir_ / "embedded", dir_ / "served", dir_ / "offline"}) {
    EXPECT_EQ(RunJson(train_ + Arguments{"--store", store, "--epochs", "0"})["logloss"], expected);
    const json features = RunJson({"inspect", store})["variables"][1];
    EXPECT_EQ(features["rows"], 100);
    EXPECT_EQ(features["spec"]["dim"], 9);
    EXPECT_THAT(RunSparsekv({"inspect", store}).out, HasSubstr("adagrad(lr=0.1,"));
  }
  ExpectFailure(train_ + Arguments{"--store", remote, "--dim", "4"}, 1, "--dim");
  ExpectFailure({"inspect", dir_ / "server-0-of-2"}, 1, "in use");
  servers.Stop();
}

TEST_F(Command, ABadLineIsReportedBeforeTheStoreChanges) {
  WriteFile(data_, ReadFile(data_) + "1,2\n");
  ExpectFailure(train_ + Arguments{"--store", dir_ / "data"}, 1, "line 20002");
  EXPECT_FALSE(std::filesystem::exists(dir_ / "data"));
}

TEST_F(Command, VerifyNamesEachDamagedFile) {
  RunJson(train_ + Arguments{"--save", dir_ / "save"});
  EXPECT_THAT(RunSparsekv({"verify", dir_ / "save"}).out, HasSubstr("is sound: 3 files"));
  const std::vector<std::string> files = Must(Files().List(dir_ / "save"));
  for (const std::string& part : std::span(files).subspan(1))
    WriteFile(dir_.path() / "save" / part, "");
  for (const std::string& part : std::span(files).subspan(1))
    ExpectFailure({"verify", dir_ / "save"}, 1, part);
}

TEST_F(Command, WrongUsageExitsWithTwoAndFailureWithOne) {
  ExpectFailure({}, 2, "subcommand");
  ExpectFailure(train_ + Arguments{"--model", "deep"}, 2, "deep");
  ExpectFailure(train_ + Arguments{"--lr", "nan"}, 2, "--lr");
  ExpectFailure(train_ + Arguments{"--batch", "0"}, 2, "--batch");
  ExpectFailure({"serve", "--memory", "lots"}, 2, "not a size");
  ExpectFailure({"serve", "--index", "2", "--count", "2"}, 2, "--index");
  ExpectFailure({"serve", "--listen", "7070"}, 1, "HOST:PORT");
  ExpectFailure({"train", dir_ / "absent.csv"}, 1, "absent.csv");
  ExpectFailure({"inspect", dir_ / "absent"}, 1, "no save at");
  ExpectFailure({"save", dir_ / "absent", dir_ / "save"}, 1, "neither a save nor a data directory");
  ExpectFailure(train_ + Arguments{"--store", "127.0.0.1:7070"}, 1, "grpc://");
  const ServerProcess server({});
  ExpectFailure({"serve", "--listen", server.address()}, 1, "port is in use");
}

// MovieLens may not be redistributed.
TEST_F(Command, ReachesTheReferenceAucOnMovieLens) {
  const char* data = std::getenv("SPARSEKV_TEST_DATA");
  const std::string ratings = Path(data != nullptr ? data : "") / "movielens/ratings.csv";
  if (data == nullptr || !std::filesystem::exists(ratings))
    GTEST_SKIP() << "set SPARSEKV_TEST_DATA to a folder that has movielens/ratings.csv";
  const Arguments train{"train",    ratings,     "--label",  "rating", "--positive-from", "4",
                        "--ignore", "timestamp", "--model",  "fm",     "--dim",           "8",
                        "--lr",     "0.1",       "--epochs", "3",      "--batch",         "256"};
  const json embedded = RunJson(train)["auc"];
  EXPECT_GE(embedded, 0.785);
  const ServerGroup servers(dir_.path(), 2, {});
  EXPECT_EQ(RunJson(train + Arguments{"--store", "grpc://" + servers.addresses()})["auc"],
            embedded);
}

}  // namespace
}  // namespace sparsekv
