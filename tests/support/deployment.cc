#include "tests/support/deployment.h"

#include "engine/engine.h"

namespace sparsekv {

std::vector<Topology> AllTopologies() {
  return {{.name = "Memory", .memory_bytes = 4 * kGiB},
          {.name = "Spilling", .resident_rows = 100, .shards = 3},
          {.name = "OneServer", .servers = 1, .memory_bytes = kGiB},
          {.name = "ThreeSpillingServers", .servers = 3, .resident_rows = 40}};
}

Deployment::Deployment(Topology topology, Path root)
    : topology_(std::move(topology)), root_(std::move(root)) {
  if (topology_.servers != 0) {
    servers_ = std::make_unique<ServerGroup>(
        root_, topology_.servers,
        Arguments{"--memory", std::to_string(topology_.memory_bytes), "--test-resident-rows",
                  std::to_string(topology_.resident_rows)});
  }
  Open();
}

Deployment::~Deployment() {
  EXPECT_EQ(store_->Close(), OkStatus());
  other_store_.reset();
  try {
    if (servers_) servers_->Stop();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

void Deployment::Open() {
  if (servers_) {
    store_ = Must(Client::Connect(servers_->addresses(), {std::chrono::minutes(5)}));
    return;
  }
  const std::string dir = topology_.resident_rows == 0 ? "" : root_ / topology_.name;
  store_ = Must(
      Engine::Open({.dir = dir, .memory_bytes = topology_.memory_bytes},
                   {.shards = topology_.shards, .max_resident_rows = topology_.resident_rows}));
}

Store& Deployment::other_store() {
  if (servers_ && !other_store_) other_store_ = Must(Client::Connect(servers_->addresses()));
  return servers_ ? *other_store_ : *store_;
}

void Deployment::Restart() {
  if (servers_) {
    servers_->Stop();
    servers_->Start();
  } else if (topology_.resident_rows != 0) {
    Must(store_->Close());
    Open();
  }
}

}  // namespace sparsekv
