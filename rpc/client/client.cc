// Client over gRPC. It checks each call against cached specs, and then sends it through Cluster.
#include "sparsekv/client.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "accessor/precision.h"
#include "base/call_gate.h"
#include "base/mutex.h"
#include "engine/job/coordinator.h"
#include "rpc/client/client_batches.h"
#include "rpc/client/client_stats.h"
#include "rpc/client/followed_save.h"
#include "rpc/client/manager.h"
#include "rpc/group/group_link.h"
#include "rpc/group/member.h"

namespace sparsekv {
namespace {

// Refuses gradients that are too large for float16, which would silently clip them.
Status CheckFitsFloat16(const MergedWrite& merged, uint32_t dim) {
  const float largest = LargestValue(DType::kFloat16);
  const Entries entries = merged.batch().entries();
  for (size_t i = 0; i < entries.size(); ++i) {
    int beyond = 0;
    for (const float x : SpanOf<float>(Bytes(merged.values(0)[i], dim * sizeof(float))))
      beyond |= static_cast<int>(std::abs(x) > largest);
    if (beyond != 0) {
      return InvalidArgument("key {} has a gradient beyond float16's {}; use bfloat16 on the wire",
                             entries[i].key, largest);
    }
  }
  return OkStatus();
}

Status StatusOf(const Status& status) { return status; }
template <typename Value>
Status StatusOf(const StatusOr<Value>& result) {
  return result.status();
}

// The servers of one layout, and what the client knows of them. A resize replaces all of it.
struct Link {
  explicit Link(std::unique_ptr<Cluster> servers) : owned(std::move(servers)) {}
  ~Link() { coordinator.Close(); }

  const std::unique_ptr<Cluster> owned;
  Cluster& cluster = *owned;
  Coordinator coordinator{cluster};
};

class GrpcClient final : public Client, public GroupLink {
 public:
  GrpcClient(std::unique_ptr<Cluster> cluster, Options options)
      : options_(std::move(options)),
        server_count_(cluster->count()),
        link_(std::make_shared<Link>(std::move(cluster))) {}
  ~GrpcClient() override { GrpcClient::Close().IgnoreError(); }

  // Refuses servers that do not belong together. Lost rows are no reason to refuse, since it takes
  // a client to load a save.
  Status CheckServers() {
    return WithLink([](Link& link) {
      // The map already says which belong together, and a lost share would never answer.
      if (link.cluster.router() != nullptr) return OkStatus();
      return link.coordinator.WithView([](const ViewPtr&) { return OkStatus(); },
                                       Coordinator::IfLost::kProceed);
    });
  }

  Status Create(std::string_view name, const VariableSpec& spec,
                const WriteOp* first_rows) override {
    return WithLink([&](Link& link) -> Status {
      RETURN_IF_ERROR(CheckCreate(name, spec, first_rows));
      std::vector<std::string> shares;
      if (first_rows != nullptr) {
        RequestSize size;
        ASSIGN_OR_RETURN(const CheckedWrite write,
                         Check(link.cluster, *first_rows, {spec, ColumnsOf(spec)}, size));
        shares = EncodeShares(link.cluster, write);
      }
      // Every trainer creates the same variables, and all but one find them there.
      const auto present = WithViewOf(link, [&](const Cluster& cluster, const View& view) {
        return FetchSchema(cluster, view, name);
      });
      if (present.ok() && !link.coordinator.last_view()->servers[0].exempt)
        return CheckSameSpec(name, (*present)->spec, spec);
      if (!present.ok() && !absl::IsNotFound(present.status())) return present.status();
      return link.coordinator.Create(name, spec, shares);
    });
  }

  Status Drop(std::string_view name) override {
    return ListingVariables(name,
                            WithLink([&](Link& link) { return link.coordinator.Drop(name); }));
  }
  Status Configure(std::string_view name, const SpecChanges& changes) override {
    return ListingVariables(
        name, WithLink([&](Link& link) { return link.coordinator.Configure(name, changes); }));
  }
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) override {
    return WithLink([&](Link& link) { return link.coordinator.Shrink(name, options); });
  }

  StatusOr<StoreStats> Stats(std::optional<std::string_view> name) override {
    return WithView(
        [&](const Cluster& cluster, const View& view) { return FetchStats(cluster, view, name); });
  }

  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override {
    if (lookup != Lookup::kCacheOnly) {
      return WithView([&](const Cluster& cluster, const View& view) {
        return SchemaIn(cluster, view, name, lookup);
      });
    }
    return WithLink([&](Link& link) -> StatusOr<std::shared_ptr<const KnownSchema>> {
      const ViewPtr view = link.coordinator.last_view();
      return view && !view->outdated ? view->FindSchema(name) : nullptr;
    });
  }

  Status Read(std::span<const ReadOp> ops) override {
    return WithView([&](const Cluster& cluster, const View& view) -> Status {
      ASSIGN_OR_RETURN(const auto reads, CheckAll<CheckedRead>(cluster, view, ops));
      return SendReads(cluster, view, reads);
    });
  }
  StatusOr<ShownSave> Shown(bool with_attachment) override {
    return WithView([&](const Cluster& cluster, const View& view) {
      return FetchShownSave(cluster, view, with_attachment);
    });
  }
  Status Write(std::span<const WriteOp> ops) override { return WriteWith(nullptr, ops).status(); }
  Status WriteOnce(WriteId id, std::span<const WriteOp> ops) override {
    return WriteWith(nullptr, ops, id).status();
  }
  StatusOr<bool> WriteAs(const v1::Membership& who, std::span<const WriteOp> ops) override {
    return WriteWith(&who, ops);
  }

  size_t server_count() const override { return server_count_; }
  std::chrono::milliseconds timeout() const override { return options_.timeout; }

  StatusOr<std::vector<v1::GroupReply>> Ask(Servers servers, const v1::GroupRequest& request,
                                            std::chrono::milliseconds timeout,
                                            bool* refused) override {
    return WithLink([&](Link& link) -> StatusOr<std::vector<v1::GroupReply>> {
      v1::GroupRequest addressed = request;
      std::vector<v1::GroupReply> replies(std::min(servers.end, link.cluster.count()) -
                                          servers.begin);
      std::vector<Call> calls;
      calls.reserve(replies.size());
      for (size_t i = 0; i < replies.size(); ++i) {
        calls.push_back(link.cluster.PlainCall(servers.begin + i, /*view=*/nullptr,
                                               IsMeeting(request) ? "Meet" : "Await", addressed,
                                               replies[i]));
      }
      const bool brief = request.has_heartbeat() || request.has_abort();
      const Status status =
          RunCalls(calls, timeout, brief ? IfRecovering::kFail : IfRecovering::kWait);
      if (refused != nullptr) *refused = std::ranges::any_of(calls, &Call::refused);
      RETURN_IF_ERROR(status);
      const ViewPtr view = link.coordinator.last_view();
      for (size_t i = 0; view && i < replies.size(); ++i) {
        if (replies[i].has_receipt())
          view->receipts[servers.begin + i]->Keep(FromProto(replies[i].receipt()));
      }
      if (request.has_join() && request.session().membership().group() == kTrainersGroup &&
          !replies.empty() && !replies[0].pending())
        trainers_id_ = replies[0].id();
      return replies;
    });
  }

  RecoveryNews recovery_news() override {
    const auto pass = gate_.Enter();
    return pass.ok() ? CurrentLink()->cluster.recovery_news() : RecoveryNews();
  }
  void ProbeRecoveries() override {
    if (const auto pass = gate_.Enter(); pass.ok()) CurrentLink()->cluster.ProbeRecoveries();
  }

  Status Prefetch(std::string_view name, std::span<const Key> keys) override {
    RETURN_IF_ERROR(CheckName(name));
    return WithView([&](const Cluster& cluster, const View& view) {
      return SendPrefetch(cluster, view, name, keys);
    });
  }

  StatusOr<ScanBatch> Scan(std::string_view name, std::span<const std::string> columns,
                           ScanCursor& cursor) override {
    RETURN_IF_ERROR(CheckName(name));
    return WithView([&](const Cluster& cluster, const View& view) {
      return SendScan(cluster, view, name, columns, cursor);
    });
  }

  StatusOr<PendingSave> StartSave(std::optional<std::string_view> name,
                                  const std::string& directory,
                                  const SaveOptions& options) override {
    return WithLink(
        [&](Link& link) { return link.coordinator.StartSave(name, directory, options); });
  }

  StatusOr<std::optional<std::string>> LoadSave(std::optional<std::string_view> name,
                                                const std::string& directory,
                                                const LoadOptions& options) override {
    return WithLink([&](Link& link) -> StatusOr<std::optional<std::string>> {
      if (!name) RETURN_IF_ERROR(link.cluster.FindStandIns());
      return link.coordinator.Load(name, directory, options, trainers_id_);
    });
  }

  Status DeleteSave(const std::string& directory) override {
    return WithLink([&](Link& link) { return link.coordinator.DeleteSave(directory); });
  }

  Status AcceptLoss() override {
    return WithLink([](Link& link) {
      RETURN_IF_ERROR(link.cluster.FindStandIns());
      return link.coordinator.AcceptLoss();
    });
  }

  Status Resize(const ResizeOptions& options) override {
    return Rearrange([&](Cluster& cluster, const ViewPtr& view) {
      return sparsekv::Resize(cluster, view, options);
    });
  }
  Status Drain(std::string_view address) override {
    return Rearrange([&](Cluster& cluster, const ViewPtr& view) {
      return sparsekv::Drain(cluster, view, address);
    });
  }

  Status Close() override {
    gate_.Close();
    const MutexLock lock(link_mutex_);
    link_.reset();
    earlier_link_.reset();
    return OkStatus();
  }

 private:
  // The caller must have a pass from gate_.
  std::shared_ptr<Link> CurrentLink() {
    std::shared_ptr<Link> unused;  // It is freed after the lock, since that waits for its threads.
    const MutexLock lock(link_mutex_);
    if (link_->cluster.resized()) {
      unused = std::exchange(earlier_link_, link_);
      link_ = std::make_shared<Link>(link_->cluster.Successor(options_));
      server_count_ = link_->cluster.count();
    }
    return link_;
  }

  // Calls `attempt` with the present link, and again whenever a resize makes it return Stale.
  template <typename Attempt>
  std::invoke_result_t<Attempt, Link&> WithLink(const Attempt& attempt) {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    for (;;) {
      const std::shared_ptr<Link> link = CurrentLink();
      auto result = attempt(*link);
      if (!IsStale(StatusOf(result)) || !link->cluster.resized()) return result;
    }
  }

  // Like Coordinator::WithView, for an attempt that may return a value.
  template <typename Attempt>
  static std::invoke_result_t<Attempt, const Cluster&, const View&> WithViewOf(
      Link& link, const Attempt& attempt) {
    std::invoke_result_t<Attempt, const Cluster&, const View&> result;
    RETURN_IF_ERROR(link.coordinator.WithView(
        [&](const ViewPtr& view) { return StatusOf(result = attempt(link.cluster, *view)); }));
    return result;
  }

  template <typename Attempt>
  std::invoke_result_t<Attempt, const Cluster&, const View&> WithView(const Attempt& attempt) {
    return WithLink([&](Link& link) { return WithViewOf(link, attempt); });
  }

  Status Rearrange(absl::FunctionRef<Status(Cluster&, const ViewPtr&)> attempt) {
    return WithLink([&](Link& link) -> Status {
      if (link.cluster.router() == nullptr) {
        return FailedPrecondition(
            "these servers were started without --etcd, so they cannot change places. Restart them "
            "under etcd, or save, and load the save into other servers");
      }
      return link.coordinator.WithView([&](const ViewPtr& view) {
        return CatchBadJson([&] { return attempt(link.cluster, view); });
      });
    });
  }

  static StatusOr<std::shared_ptr<const KnownSchema>> SchemaIn(const Cluster& cluster,
                                                               const View& view,
                                                               std::string_view name,
                                                               Lookup lookup) {
    if (auto schema = lookup == Lookup::kFresh ? nullptr : view.FindSchema(name)) return schema;
    return FetchSchema(cluster, view, name);
  }

  // If `status` says that there is no such variable, returns an error that lists those that exist.
  Status ListingVariables(std::string_view name, const Status& status) {
    if (!absl::IsNotFound(status)) return status;
    const Status found = FindSchema(name, Lookup::kFresh).status();
    return absl::IsNotFound(found) ? found : status;
  }

  StatusOr<CheckedRead> Check(const Cluster& cluster, const ReadOp& op, Schema schema,
                              RequestSize& size) const {
    CheckedRead read{&op, schema.spec.dim};
    ASSIGN_OR_RETURN(read.places, CheckRead(op, schema, size));
    ASSIGN_OR_RETURN(read.batch, KeyBatch::Group(op.keys, cluster.routes()));
    // Through shared memory, a repeated row costs less than the search for repeats.
    const bool local = cluster.count() == 1 && cluster.server(0).shares_memory;
    if (!HasDistinctKeys(op) && !local) read.batch.MergeRepeats();
    if (!schema.spec.shape && op.columns.size() == 1 && op.columns[0].name == kWeights)
      read.wire_dtype = options_.wire_dtype;
    return read;
  }

  StatusOr<CheckedWrite> Check(const Cluster& cluster, const WriteOp& op, Schema schema,
                               RequestSize& size) const {
    ASSIGN_OR_RETURN(MergedWrite merged, MergedWrite::From(op, schema, cluster.routes(), size));
    const bool push = op.kind == WriteKind::kPush;
    const DType wire_dtype = push && !schema.spec.shape ? options_.wire_dtype : DType::kFloat32;
    if (wire_dtype == DType::kFloat16)
      RETURN_IF_ERROR(InVariable(CheckFitsFloat16(merged, schema.spec.dim), op.variable));
    return CheckedWrite{&op, schema.spec.dim, std::move(merged), push || op.kind == WriteKind::kAdd,
                        wire_dtype};
  }

  template <typename Checked, typename Op>
  StatusOr<std::vector<Checked>> CheckAll(const Cluster& cluster, const View& view,
                                          std::span<const Op> ops) const {
    std::vector<Checked> checked;
    RETURN_IF_ERROR(CheckWithFreshSchemas([&](Lookup lookup) -> Status {
      checked.clear();
      RequestSize size;
      for (const Op& op : ops) {
        ASSIGN_OR_RETURN(const auto schema, SchemaIn(cluster, view, op.variable, lookup));
        ASSIGN_OR_RETURN(checked.emplace_back(), Check(cluster, op, schema->view(), size));
      }
      return OkStatus();
    }));
    return checked;
  }

  // A caller that passes `id` may itself repeat the write under that id. Returns what WriteAs
  // does.
  StatusOr<bool> WriteWith(const v1::Membership* who, std::span<const WriteOp> ops,
                           std::optional<WriteId> id = std::nullopt) {
    WriteTries tries{id ? *id : writers_.Take(), who};
    const Status status = WithLink([&](Link& link) {
      // Positions in the logs of an earlier layout say nothing about this one's.
      if (!tries.known_positions.empty()) tries.known_positions.assign(link.cluster.count(), 0);
      return WithViewOf(link, [&](const Cluster& cluster, const View& view) -> Status {
        ASSIGN_OR_RETURN(const auto writes, CheckAll<CheckedWrite>(cluster, view, ops));
        return SendWrites(cluster, view, writes, tries);
      });
    });
    if (!status.ok() && tries.may_have_run) {
      // The write may still arrive, so its writer is never used again.
      return Status(status.code(),
                    fmt::format("{}; the write may have {}", MessageOf(status),
                                tries.servers > 1 ? "reached only some servers" : "been applied"));
    }
    if (!id) writers_.GiveBack(tries.id);
    RETURN_IF_ERROR(status);
    return tries.step_applied;
  }

  const Options options_;
  std::atomic<size_t> server_count_;
  WriterPool writers_;
  CallGate gate_;
  Mutex link_mutex_;
  std::shared_ptr<Link> link_ ABSL_GUARDED_BY(link_mutex_);  // Null after Close.
  // Kept, so that no trainer waits for its threads to end during the switch.
  std::shared_ptr<Link> earlier_link_ ABSL_GUARDED_BY(link_mutex_);
  // The group of trainers that this client joined last. Its loads may replace that group's rows.
  std::atomic<uint64_t> trainers_id_ = 0;
};

}  // namespace

StatusOr<std::unique_ptr<Client>> Client::Connect(std::string_view addresses,
                                                  const Options& options) {
  RETURN_IF_ERROR(CheckTimeout(options.timeout));
  if (options.wire_dtype > DType::kBFloat16)
    return InvalidArgument("wire_dtype is float32, float16 or bfloat16");
  ASSIGN_OR_RETURN(auto cluster, Cluster::Connect(addresses, options));
  auto client = std::make_unique<GrpcClient>(std::move(cluster), options);
  RETURN_IF_ERROR(client->CheckServers());
  return client;
}

}  // namespace sparsekv
