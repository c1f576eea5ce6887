// Benchmarks of a server process on loopback: pulls against Redis, and the cost of the log.
#include <arpa/inet.h>
#include <hiredis/hiredis.h>
#include <unistd.h>

#include "bench/harness.h"

namespace sparsekv {
namespace {

int FreePort() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  Require(bind(probe, generic, size) == 0 && getsockname(probe, generic, &size) == 0,
          "no free port");
  close(probe);
  return ntohs(address.sin_port);
}

// Debian's redis-check-rdb is the same binary as redis-server, and picks its role from the name
// that it is run under. So a symbolic link makes either one a server.
std::string RedisCommand(const TempDir& dir) {
  const std::string installed =
      Process({"sh", "-c", "command -v redis-server || command -v redis-check-rdb"})
          .ReadLine()
          .value_or("");
  Require(!installed.empty(), "Redis is not installed");
  std::filesystem::create_symlink(installed, dir / "redis-server");
  return dir / "redis-server";
}

// A Redis server without persistence, and Redis's own C client. Keys and values are binary.
class Redis {
 public:
  Redis() {
    for (std::string line; line.find("Ready to accept") == std::string::npos;) {
      line = server_.ReadLine().value_or("");
      Require(!line.empty(), "redis-server did not start");
    }
    client_.reset(redisConnect("127.0.0.1", port_));
    // Keep the buffer between replies, as hiredis advises for large ones.
    client_->reader->maxbuf = 0;
  }

  void Set(KeySpan keys, const Floats& rows, size_t dim) {
    Start("MSET");
    for (size_t i = 0; i < keys.size(); ++i) {
      Add(&keys[i], sizeof(Key));
      Add(&rows[i * dim], dim * sizeof(float));
    }
    Require(Send()->type == REDIS_REPLY_STATUS, "MSET failed");
  }

  void Get(KeySpan keys, Floats& rows, size_t dim) {
    Start("MGET");
    for (const Key& key : keys) Add(&key, sizeof key);
    const Reply reply = Send();
    for (size_t i = 0; i < keys.size(); ++i)
      std::memcpy(&rows[i * dim], reply->element[i]->str, dim * sizeof(float));
  }

 private:
  using Reply = std::unique_ptr<redisReply, void (*)(void*)>;

  void Start(const char* command) {
    arguments_ = {command};
    lengths_ = {std::strlen(command)};
  }
  void Add(const void* bytes, size_t length) {
    arguments_.push_back(static_cast<const char*>(bytes));
    lengths_.push_back(length);
  }
  Reply Send() {
    Reply reply(static_cast<redisReply*>(redisCommandArgv(client_.get(),
                                                          static_cast<int>(arguments_.size()),
                                                          arguments_.data(), lengths_.data())),
                freeReplyObject);
    Require(reply != nullptr, "Redis does not answer");
    return reply;
  }

  const TempDir dir_;
  const int port_ = FreePort();
  Process server_{{RedisCommand(dir_), "--bind", "127.0.0.1", "--port", std::to_string(port_),
                   "--save", "", "--appendonly", "no", "--dir", dir_.path()}};
  std::unique_ptr<redisContext, void (*)(redisContext*)> client_{nullptr, redisFree};
  std::vector<const char*> arguments_;
  std::vector<size_t> lengths_;
};

}  // namespace

void GrpcBenchmark() {
  Batches batches(kRows);
  for (const uint32_t dim : {16, 64}) {
    // Redis has only the socket, so sparsekv gets no more.
    const Served served({}, /*shared_memory=*/false);
    const SparseVariable emb = Fill(*served.client, dim);
    Redis redis;
    Floats rows(kBatchKeys * dim);
    ForEachBatchOfRows(kRows, [&](KeySpan keys) {
      Must(emb.Pull(keys, std::span(rows).first(keys.size() * dim)));
      redis.Set(keys, rows, dim);
    });
    Floats redis_rows(rows.size());
    const KeySpan sample = batches.Next();
    Must(emb.Pull(sample, rows));
    redis.Get(sample, redis_rows, dim);
    Require(rows == redis_rows, "Redis and the store disagree");

    const Line line{"M keys/s", fmt::format("Pull, dim {}", dim)};
    Batches their_batches = batches;
    const auto rates = line.Alternate(
        {{"sparsekv", Timed([&] { Must(emb.Pull(batches.Next(), rows)); })},
         {"Redis MGET", Timed([&] { redis.Get(their_batches.Next(), rows, dim); })}});
    line.Report("Ratio", Ratios(rates[0], rates[1]), dim == 16 ? AtLeast(5, 10) : AtLeast(3, 5));
  }
}

void LogBenchmark() {
  constexpr uint32_t kDim = 16;
  const TempDir dir;
  const Served logged({"--dir", dir / "log", "--durability", "log"});
  const Served unlogged({"--dir", dir / "none", "--durability", "none"});
  const std::array variables{Fill(*logged.client, kDim), Fill(*unlogged.client, kDim)};
  Batches batches(kRows);
  const Floats gradients = BatchGradients(kDim);
  // Trials are long enough to include recovery points. The sync before each keeps one side's
  // pending disk writes out of the other's trial.
  const auto trial = [&](const SparseVariable& emb) {
    return After(sync,
                 Timed([&] { Must(emb.Push(batches.Next(), gradients)); }, kBatchMillions, 10));
  };
  const Line line{"M keys/s", "Push, dim 16"};
  const auto rates =
      line.Alternate({{"log", trial(variables[0])}, {"none", trial(variables[1])}}, 3);
  line.Report("Ratio", Ratios(rates[0], rates[1]), AtLeast(0.6));
}

}  // namespace sparsekv
