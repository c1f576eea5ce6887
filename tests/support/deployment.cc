#include "tests/support/deployment.h"

#include "engine/engine.h"

namespace sparsekv {

namespace {

// A communicator that flushes after each write, so that it behaves like a plain store.
class Flushing final : public Store {
 public:
  Flushing(Store& store, Communicator::Mode mode)
      : inner_(Must(Communicator::Open(store, {mode}))) {
    Must(inner_->Start());
  }

  Status Write(std::span<const WriteOp> ops) override {
    RETURN_IF_ERROR(inner_->Write(ops));
    return inner_->Flush();
  }

  Status Create(std::string_view name, const VariableSpec& spec, const WriteOp* rows) override {
    return inner_->Create(name, spec, rows);
  }
  Status Drop(std::string_view name) override { return inner_->Drop(name); }
  Status Configure(std::string_view name, const SpecChanges& changes) override {
    return inner_->Configure(name, changes);
  }
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) override {
    return inner_->Shrink(name, options);
  }
  StatusOr<StoreStats> Stats(std::optional<std::string_view> name) override {
    return inner_->Stats(name);
  }
  Status Read(std::span<const ReadOp> ops) override { return inner_->Read(ops); }
  Status Prefetch(std::string_view name, std::span<const Key> keys) override {
    return inner_->Prefetch(name, keys);
  }
  StatusOr<ScanBatch> Scan(std::string_view name, std::span<const std::string> columns,
                           ScanCursor& cursor) override {
    return inner_->Scan(name, columns, cursor);
  }
  StatusOr<PendingSave> StartSave(std::optional<std::string_view> name,
                                  const std::string& directory,
                                  const SaveOptions& options) override {
    return inner_->StartSave(name, directory, options);
  }
  StatusOr<std::optional<std::string>> LoadSave(std::optional<std::string_view> name,
                                                const std::string& directory,
                                                const LoadOptions& options) override {
    return inner_->LoadSave(name, directory, options);
  }
  Status DeleteSave(const std::string& directory) override { return inner_->DeleteSave(directory); }
  Status Close() override { return inner_->Close(); }
  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override {
    return inner_->FindSchema(name, lookup);
  }

 private:
  const std::unique_ptr<Communicator> inner_;
};

}  // namespace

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
  if (topology_.mode) front_ = std::make_unique<Flushing>(*store_, *topology_.mode);
}

Deployment::~Deployment() {
  front_.reset();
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
