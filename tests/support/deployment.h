// Each way to run a store, so that one suite can test them all.
#pragma once

#include "tests/support/testing.h"

namespace sparsekv {

struct Topology {
  std::string name;
  size_t servers = 0;  // 0 for a store in this process.
  // The most rows that each store keeps in memory. With 0 there is no such limit, and a store in
  // this process has no data directory.
  size_t resident_rows = 0;
  uint32_t shards = 0;
  uint64_t memory_bytes = 64 * kMiB;
  // If set, calls go through a communicator in this mode, which is flushed after each write.
  std::optional<Communicator::Mode> mode = std::nullopt;
};

inline void PrintTo(const Topology& topology, std::ostream* out) { *out << topology.name; }

std::vector<Topology> AllTopologies();

class Deployment {
 public:
  // Data directories and saves go under `root`.
  Deployment(Topology topology, Path root);
  ~Deployment();

  Store& store() { return front_ ? *front_ : *store_; }
  // A second client of the servers, or the same store in this process.
  Store& other_store();
  // Closes and reopens the store, unless it is memory only. Take new variable handles afterwards.
  void Restart();

 private:
  void Open();

  const Topology topology_;
  const Path root_;
  std::unique_ptr<ServerGroup> servers_;
  std::unique_ptr<Store> store_;
  std::unique_ptr<Store> other_store_;
  std::unique_ptr<Store> front_;
};

class StoreTest : public testing::TestWithParam<Topology> {
 protected:
  Store& store() { return deployment_.store(); }
  SparseVariable Create(std::string_view name, const VariableSpec& spec) {
    return Must(store().CreateSparse(name, spec));
  }

  TempDir dir_;
  const std::string save_ = dir_ / "save";
  Deployment deployment_{GetParam(), dir_.path()};
};

#define ON_EVERY_TOPOLOGY(suite)                                          \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(AllTopologies()), \
                           testing::PrintToStringParamName())

}  // namespace sparsekv
