// Client over gRPC. It checks each call against cached specs, and then sends it through Cluster.
#include "sparsekv/client.h"

#include <algorithm>
#include <cmath>

#include "accessor/precision.h"
#include "base/call_gate.h"
#include "base/mutex.h"
#include "engine/job/coordinator.h"
#include "rpc/client/client_batches.h"
#include "rpc/client/client_stats.h"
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

StatusOr<ScanBatch> DecodeScan(const v1::ScanReply& reply, size_t columns, uint64_t position) {
  const size_t count = reply.keys().size() / sizeof(Key);
  const auto whole_rows = [&](const std::string& column) {
    return count == 0 ? column.empty() : !column.empty() && column.size() % count == 0;
  };
  if (reply.keys().size() % sizeof(Key) != 0 ||
      static_cast<size_t>(reply.columns_size()) != columns ||
      !std::ranges::all_of(reply.columns(), whole_rows) ||
      (!reply.done() && reply.cursor() <= position)) {
    return DataLoss("the reply to a scan is malformed");
  }
  ScanBatch batch{.keys = std::vector<Key>(count)};
  std::ranges::copy(AsBytes(reply.keys()), std::as_writable_bytes(std::span(batch.keys)).begin());
  for (const std::string& column : reply.columns())
    batch.columns.emplace_back(AsBytes(column).begin(), AsBytes(column).end());
  return batch;
}

Status StatusOf(const Status& status) { return status; }
template <typename Value>
Status StatusOf(const StatusOr<Value>& result) {
  return result.status();
}

class GrpcClient final : public Client, public GroupLink {
 public:
  GrpcClient(std::unique_ptr<Cluster> cluster, DType wire_dtype)
      : cluster_(std::move(cluster)),
        server_count_(cluster_->count()),
        timeout_(cluster_->timeout()),
        wire_dtype_(wire_dtype),
        coordinator_(*cluster_) {}
  ~GrpcClient() override { GrpcClient::Close().IgnoreError(); }

  // Refuses servers that do not belong together. Lost rows are no reason to refuse, since it takes
  // a client to load a save.
  Status CheckServers() {
    // The map already says which belong together, and a lost share would never answer.
    if (cluster_->is_under_etcd()) return OkStatus();
    return coordinator_.WithView([](const ViewPtr&) { return OkStatus(); },
                                 Coordinator::IfLost::kProceed);
  }

  Status Create(std::string_view name, const VariableSpec& spec,
                const WriteOp* first_rows) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    RETURN_IF_ERROR(CheckCreate(name, spec, first_rows));
    std::vector<std::string> shares;
    if (first_rows != nullptr) {
      RequestSize size;
      ASSIGN_OR_RETURN(const CheckedWrite write, Check(*first_rows, {spec, ColumnsOf(spec)}, size));
      shares = EncodeShares(*cluster_, write);
    }
    // Every trainer creates the same variables, and all but one find them there.
    const auto present = FindSchema(name, Lookup::kFresh);
    if (present.ok() && !coordinator_.last_view()->servers[0].exempt)
      return CheckSameSpec(name, (*present)->spec, spec);
    if (!present.ok() && !absl::IsNotFound(present.status())) return present.status();
    return coordinator_.Create(name, spec, shares);
  }

  Status Drop(std::string_view name) override {
    return ListingVariables(name, coordinator_.Drop(name));
  }
  Status Configure(std::string_view name, const SpecChanges& changes) override {
    return ListingVariables(name, coordinator_.Configure(name, changes));
  }
  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) override {
    return coordinator_.Shrink(name, options);
  }

  StatusOr<StoreStats> Stats(std::optional<std::string_view> name) override {
    return WithView([&](const View& view) { return FetchStats(*cluster_, view, name); });
  }

  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override {
    if (lookup != Lookup::kCacheOnly)
      return WithView([&](const View& view) { return SchemaIn(view, name, lookup); });
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    const ViewPtr view = coordinator_.last_view();
    return view && !view->outdated ? view->FindSchema(name) : nullptr;
  }

  Status Read(std::span<const ReadOp> ops) override {
    return WithView([&](const View& view) -> Status {
      ASSIGN_OR_RETURN(const auto reads, CheckAll<CheckedRead>(view, ops));
      return SendReads(*cluster_, view, reads);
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
  std::chrono::milliseconds timeout() const override { return timeout_; }

  StatusOr<std::vector<v1::GroupReply>> Ask(Servers servers, const v1::GroupRequest& request,
                                            std::chrono::milliseconds timeout,
                                            bool* refused) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    v1::GroupRequest addressed = request;
    std::vector<v1::GroupReply> replies(servers.end - servers.begin);
    std::vector<Call> calls;
    calls.reserve(replies.size());
    for (size_t i = 0; i < replies.size(); ++i) {
      calls.push_back(cluster_->PlainCall(servers.begin + i, /*view=*/nullptr,
                                          IsMeeting(request) ? "Meet" : "Await", addressed,
                                          replies[i]));
    }
    const bool brief = request.has_heartbeat() || request.has_abort();
    const Status status =
        RunCalls(calls, timeout, brief ? IfRecovering::kFail : IfRecovering::kWait);
    if (refused != nullptr) *refused = std::ranges::any_of(calls, &Call::refused);
    RETURN_IF_ERROR(status);
    const ViewPtr view = coordinator_.last_view();
    for (size_t i = 0; view && i < replies.size(); ++i) {
      if (replies[i].has_receipt())
        view->receipts[servers.begin + i]->Keep(FromProto(replies[i].receipt()));
    }
    if (request.has_join() && request.session().membership().group() == kTrainersGroup &&
        !replies.empty() && !replies[0].pending())
      trainers_id_ = replies[0].id();
    return replies;
  }

  RecoveryNews recovery_news() override {
    const auto pass = gate_.Enter();
    return pass.ok() ? cluster_->recovery_news() : RecoveryNews();
  }
  void ProbeRecoveries() override {
    if (const auto pass = gate_.Enter(); pass.ok()) cluster_->ProbeRecoveries();
  }

  Status Prefetch(std::string_view name, std::span<const Key> keys) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    RETURN_IF_ERROR(CheckName(name));
    keys = keys.first(std::min(keys.size(), kMaxPrefetchKeys * cluster_->count()));
    ASSIGN_OR_RETURN(KeyBatch batch, KeyBatch::Group(keys, cluster_->routes()));
    batch.MergeRepeats();
    return WithView([&](const View& view) {
      std::vector<Call> calls;
      for (size_t index = 0; index < cluster_->count(); ++index) {
        if (index != 0 && batch.group(index).empty()) continue;
        const auto message = [&, index, entries = batch.group(index)](size_t, bool) {
          v1::PrefetchRequest request;
          cluster_->FillSession(index, &view, *request.mutable_session());
          request.set_variable(std::string(name));
          return Pack(request, PackKeys({&entries, 1}));
        };
        calls.push_back({&cluster_->server(index), "Prefetch", message,
                         [](const grpc::ByteBuffer&) { return OkStatus(); }});
      }
      return cluster_->Run(calls);
    });
  }

  StatusOr<ScanBatch> Scan(std::string_view name, std::span<const std::string> columns,
                           ScanCursor& cursor) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    RETURN_IF_ERROR(CheckName(name));
    if (cursor.done)
      return ScanBatch{.columns = std::vector<std::vector<std::byte>>(columns.size())};
    v1::ScanRequest request;
    request.set_variable(std::string(name));
    for (const std::string& column : columns) request.add_columns(column);
    request.set_cursor(cursor.position);
    request.set_waiting_keys(cursor.waiting_keys);
    v1::ScanReply reply;
    const size_t server = cluster_->routes().OwnerOf(cursor.position);
    RETURN_IF_ERROR(WithView([&](const View& view) {
      Call call = cluster_->PlainCall(server, &view, "Scan", request, reply);
      return cluster_->Run({&call, 1});
    }));
    ASSIGN_OR_RETURN(ScanBatch batch, DecodeScan(reply, columns.size(), cursor.position));
    // A server's final cursor is where the next server's keys begin, so the scan moves on by
    // itself.
    cursor.position = reply.cursor();
    cursor.done = reply.done() && server + 1 == cluster_->count();
    return batch;
  }

  StatusOr<PendingSave> StartSave(std::optional<std::string_view> name,
                                  const std::string& directory,
                                  const SaveOptions& options) override {
    return coordinator_.StartSave(name, directory, options);
  }

  StatusOr<std::optional<std::string>> LoadSave(std::optional<std::string_view> name,
                                                const std::string& directory,
                                                const LoadOptions& options) override {
    if (!name) RETURN_IF_ERROR(FindStandIns());
    return coordinator_.Load(name, directory, options, trainers_id_);
  }

  Status DeleteSave(const std::string& directory) override {
    return coordinator_.DeleteSave(directory);
  }

  Status AcceptLoss() override {
    RETURN_IF_ERROR(FindStandIns());
    return coordinator_.AcceptLoss();
  }

  Status Close() override {
    gate_.Close();
    coordinator_.Close();
    const MutexLock lock(close_mutex_);
    cluster_.reset();
    return OkStatus();
  }

 private:
  Status FindStandIns() {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    return cluster_->FindStandIns();
  }

  // Like Coordinator::WithView, for an attempt that may return a value.
  template <typename Attempt>
  std::invoke_result_t<Attempt, const View&> WithView(const Attempt& attempt) {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    std::invoke_result_t<Attempt, const View&> result;
    RETURN_IF_ERROR(coordinator_.WithView(
        [&](const ViewPtr& view) { return StatusOf(result = attempt(*view)); }));
    return result;
  }

  StatusOr<std::shared_ptr<const KnownSchema>> SchemaIn(const View& view, std::string_view name,
                                                        Lookup lookup) const {
    if (auto schema = lookup == Lookup::kFresh ? nullptr : view.FindSchema(name)) return schema;
    return FetchSchema(*cluster_, view, name);
  }

  // If `status` says that there is no such variable, returns an error that lists those that exist.
  Status ListingVariables(std::string_view name, const Status& status) {
    if (!absl::IsNotFound(status)) return status;
    const Status found = FindSchema(name, Lookup::kFresh).status();
    return absl::IsNotFound(found) ? found : status;
  }

  StatusOr<CheckedRead> Check(const ReadOp& op, Schema schema, RequestSize& size) const {
    CheckedRead read{&op, schema.spec.dim};
    ASSIGN_OR_RETURN(read.places, CheckRead(op, schema, size));
    ASSIGN_OR_RETURN(read.batch, KeyBatch::Group(op.keys, cluster_->routes()));
    // Through shared memory, a repeated row costs less than the search for repeats.
    const bool local = server_count_ == 1 && cluster_->server(0).shares_memory;
    if (!HasDistinctKeys(op) && !local) read.batch.MergeRepeats();
    if (!schema.spec.shape && op.columns.size() == 1 && op.columns[0].name == kWeights)
      read.wire_dtype = wire_dtype_;
    return read;
  }

  StatusOr<CheckedWrite> Check(const WriteOp& op, Schema schema, RequestSize& size) const {
    ASSIGN_OR_RETURN(MergedWrite merged, MergedWrite::From(op, schema, cluster_->routes(), size));
    const bool push = op.kind == WriteKind::kPush;
    const DType wire_dtype = push && !schema.spec.shape ? wire_dtype_ : DType::kFloat32;
    if (wire_dtype == DType::kFloat16)
      RETURN_IF_ERROR(InVariable(CheckFitsFloat16(merged, schema.spec.dim), op.variable));
    return CheckedWrite{&op, schema.spec.dim, std::move(merged), push || op.kind == WriteKind::kAdd,
                        wire_dtype};
  }

  template <typename Checked, typename Op>
  StatusOr<std::vector<Checked>> CheckAll(const View& view, std::span<const Op> ops) const {
    std::vector<Checked> checked;
    RETURN_IF_ERROR(CheckWithFreshSchemas([&](Lookup lookup) -> Status {
      checked.clear();
      RequestSize size;
      for (const Op& op : ops) {
        ASSIGN_OR_RETURN(const auto schema, SchemaIn(view, op.variable, lookup));
        ASSIGN_OR_RETURN(checked.emplace_back(), Check(op, schema->view(), size));
      }
      return OkStatus();
    }));
    return checked;
  }

  // A caller that passes `id` may itself repeat the write under that id. Returns what WriteAs
  // does.
  StatusOr<bool> WriteWith(const v1::Membership* who, std::span<const WriteOp> ops,
                           std::optional<WriteId> id = std::nullopt) {
    WriteTries tries{id ? *id : coordinator_.writers().Take(), who};
    const Status status = WithView([&](const View& view) -> Status {
      ASSIGN_OR_RETURN(const auto writes, CheckAll<CheckedWrite>(view, ops));
      return SendWrites(*cluster_, view, writes, tries);
    });
    if (!status.ok() && tries.may_have_run) {
      // The write may still arrive, so its writer is never used again.
      return Status(status.code(),
                    fmt::format("{}; the write may have {}", MessageOf(status),
                                tries.servers > 1 ? "reached only some servers" : "been applied"));
    }
    if (!id) coordinator_.writers().GiveBack(tries.id);
    RETURN_IF_ERROR(status);
    return tries.step_applied;
  }

  // Close resets it, so use it only with a pass from gate_, or through coordinator_.
  std::unique_ptr<Cluster> cluster_;
  const size_t server_count_;
  const std::chrono::milliseconds timeout_;
  const DType wire_dtype_;
  Coordinator coordinator_;
  CallGate gate_;
  Mutex close_mutex_;  // Keeps two calls of Close from resetting cluster_ at once.
  // The group of trainers that this client joined last. Its loads may replace that group's rows.
  std::atomic<uint64_t> trainers_id_ = 0;
};

}  // namespace

StatusOr<std::unique_ptr<Client>> Client::Connect(std::string_view addresses,
                                                  const Options& options) {
  RETURN_IF_ERROR(CheckTimeout(options.timeout));
  ASSIGN_OR_RETURN(auto cluster, Cluster::Connect(addresses, options));
  auto client = std::make_unique<GrpcClient>(std::move(cluster), options.wire_dtype);
  RETURN_IF_ERROR(client->CheckServers());
  return client;
}

}  // namespace sparsekv
