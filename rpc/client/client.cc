// Client over gRPC. It checks each call against cached specs, and then sends it through Cluster.
#include "sparsekv/client.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "accessor/precision.h"
#include "base/call_gate.h"
#include "base/mutex.h"
#include "rpc/client/client_batches.h"
#include "rpc/client/schema_cache.h"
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

Status AddStats(const v1::StatsReply& reply, std::map<std::string, VariableStats>& variables,
                StoreStats& total) {
  for (const v1::StatsReply::Variable& share : reply.variables()) {
    VariableStats& variable = variables[share.name()];
    variable.name = share.name();
    ASSIGN_OR_RETURN(variable.spec, SpecFromJson(share.spec()));
    variable.steps = std::max(variable.steps, share.steps());
    variable.rows += share.rows();
    variable.rows_in_memory += share.rows_in_memory();
    variable.memory_bytes += share.memory_bytes();
    variable.disk_lookups += share.disk_lookups();
    variable.waiting_keys += share.waiting_keys();
    variable.clock = std::max(variable.clock, share.clock());
    variable.clock_is_set |= share.clock_is_set();
    variable.rounded_writes = std::max(variable.rounded_writes, share.rounded_writes());
    variable.stored_seed = share.stored_seed();
  }
  total.memory_bytes += reply.memory_bytes();
  total.budget_bytes += reply.budget_bytes();
  total.disk_bytes += reply.disk_bytes();
  total.log_bytes += reply.log_bytes();
  return OkStatus();
}

// Merges one server's errors into `errors`. Each task keeps one message: that of the first server
// where it is still failing, or else that of the first server where it has failed.
void AddBackgroundErrors(const v1::StatsReply& reply, const Connection& server,
                         std::vector<BackgroundError>& errors) {
  for (const v1::StatsReply::BackgroundError& share : reply.background_errors()) {
    auto error = std::ranges::find(errors, share.task(), &BackgroundError::task);
    if (error == errors.end()) error = errors.insert(error, {.task = share.task()});
    if (error->message.empty() || (share.ongoing() && !error->ongoing))
      error->message = fmt::format("{}: {}", server.name(), share.message());
    error->count += share.count();
    error->ongoing |= share.ongoing();
  }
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

class GrpcClient final : public Client, public GroupLink {
 public:
  GrpcClient(std::unique_ptr<Cluster> cluster, DType wire_dtype)
      : cluster_(std::move(cluster)),
        server_count_(cluster_->count()),
        timeout_(cluster_->timeout()),
        wire_dtype_(wire_dtype),
        coordinator_(*cluster_) {}
  ~GrpcClient() override { GrpcClient::Close().IgnoreError(); }

  Status Create(std::string_view name, const VariableSpec& spec,
                const WriteOp* first_rows) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    RETURN_IF_ERROR(CheckCreate(name, spec, first_rows));
    schemas_.Forget();
    if (first_rows == nullptr) return SendCreate(*cluster_, name, spec, nullptr);
    RequestSize size;
    ASSIGN_OR_RETURN(const CheckedWrite write, Check(*first_rows, {spec, ColumnsOf(spec)}, size));
    return SendCreate(*cluster_, name, spec, &write);
  }

  Status Drop(std::string_view name) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    RETURN_IF_ERROR(CheckName(name));
    std::vector<Cluster::Change> changes;
    changes.reserve(cluster_->count());
    for (size_t server = 0; server < cluster_->count(); ++server) {
      changes.push_back({server, "Drop", [name](size_t, const v1::Session& session) {
                           v1::DropRequest request;
                           *request.mutable_session() = session;
                           request.set_variable(std::string(name));
                           return Pack(request);
                         }});
    }
    const Status status = cluster_->RunChanges(changes);
    schemas_.Forget();
    return status;
  }

  Status Configure(std::string_view name, const SpecChanges& changes) override {
    ASSIGN_OR_RETURN(VariableSpec spec, Spec(name));
    const Status status = coordinator_.Configure(name, std::move(spec), changes);
    schemas_.Forget();
    return status;
  }

  StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) override {
    return coordinator_.Shrink(name, options);
  }

  StatusOr<StoreStats> Stats(std::optional<std::string_view> name) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    ASSIGN_OR_RETURN(StoreStats stats, FetchStats(name, /*specs_only=*/false));
    for (const VariableStats& variable : stats.variables)
      schemas_.ForgetIfChanged(variable.name, variable.spec);
    return stats;
  }

  StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                          Lookup lookup) override {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    return schemas_.Get(name, lookup);
  }

  Status Read(std::span<const ReadOp> ops) override {
    return CheckAndSend<CheckedRead>(ops, SendReads);
  }
  Status Write(std::span<const WriteOp> ops) override { return WriteWith(nullptr, ops); }
  Status WriteOnce(WriteId id, std::span<const WriteOp> ops) override {
    return WriteWith(nullptr, ops, id);
  }
  Status WriteAs(const v1::Membership& who, std::span<const WriteOp> ops) override {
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
      calls.push_back(cluster_->PlainCall(servers.begin + i, IsMeeting(request) ? "Meet" : "Await",
                                          addressed, replies[i]));
    }
    const bool brief = request.has_heartbeat() || request.has_abort();
    const Status status =
        RunCalls(calls, timeout, brief ? IfRecovering::kFail : IfRecovering::kWait);
    if (refused != nullptr) *refused = std::ranges::any_of(calls, &Call::refused);
    RETURN_IF_ERROR(status);
    for (size_t i = 0; i < replies.size(); ++i) {
      if (replies[i].has_receipt()) calls[i].server->KeepReceipt(FromProto(replies[i].receipt()));
    }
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
    std::vector<Call> calls;
    for (size_t index = 0; index < cluster_->count(); ++index) {
      if (index != 0 && batch.group(index).empty()) continue;
      Connection& server = cluster_->server(index);
      const auto message = [&server, name, entries = batch.group(index)](size_t, bool) {
        v1::PrefetchRequest request;
        server.FillSession(*request.mutable_session());
        request.set_variable(std::string(name));
        return Pack(request, PackKeys({&entries, 1}));
      };
      calls.push_back(
          {&server, "Prefetch", message, [](const grpc::ByteBuffer&) { return OkStatus(); }});
    }
    return cluster_->Run(calls);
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
    Call call = cluster_->PlainCall(server, "Scan", request, reply);
    RETURN_IF_ERROR(cluster_->Run({&call, 1}));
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
    auto attachment = coordinator_.Load(name, directory, options);
    schemas_.Forget();
    return attachment;
  }

  Status DeleteSave(const std::string& directory) override {
    return coordinator_.DeleteSave(directory);
  }

  Status Close() override {
    coordinator_.Close();
    gate_.Close();
    const MutexLock lock(close_mutex_);
    cluster_.reset();
    return OkStatus();
  }

 private:
  StatusOr<StoreStats> FetchStats(std::optional<std::string_view> name, bool specs_only) const {
    const size_t servers = specs_only ? 1 : cluster_->count();
    v1::StatsRequest request;
    request.set_specs_only(specs_only);
    if (name) {
      RETURN_IF_ERROR(CheckName(*name));
      request.set_variable(std::string(*name));
    }
    std::vector<v1::StatsReply> replies(servers);
    std::vector<Call> calls;
    calls.reserve(servers);
    for (size_t server = 0; server < servers; ++server)
      calls.push_back(cluster_->PlainCall(server, "Stats", request, replies[server]));
    RETURN_IF_ERROR(cluster_->Run(calls));
    StoreStats stats{.servers = static_cast<uint32_t>(cluster_->count())};
    std::map<std::string, VariableStats> variables;
    for (size_t server = 0; server < servers; ++server) {
      RETURN_IF_ERROR(AddStats(replies[server], variables, stats));
      AddBackgroundErrors(replies[server], cluster_->server(server), stats.background_errors);
    }
    for (auto& entry : variables) stats.variables.push_back(std::move(entry.second));
    if (name && stats.variables.size() != 1)
      return DataLoss("the servers' reply does not describe \"{}\"", *name);
    return stats;
  }

  StatusOr<VariableSpec> FetchSpec(std::string_view name) const {
    ASSIGN_OR_RETURN(const StoreStats stats, FetchStats(name, /*specs_only=*/true));
    return stats.variables[0].spec;
  }

  StatusOr<CheckedRead> Check(const ReadOp& op, Schema schema, RequestSize& size) const {
    CheckedRead read{&op, schema.spec.dim};
    ASSIGN_OR_RETURN(read.places, CheckRead(op, schema, size));
    ASSIGN_OR_RETURN(read.batch, KeyBatch::Group(op.keys, cluster_->routes()));
    read.batch.MergeRepeats();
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

  template <typename Checked, typename Op, typename Send>
  Status CheckAndSend(std::span<const Op> ops, const Send& send) {
    ASSIGN_OR_RETURN(const auto pass, gate_.Enter());
    std::vector<Checked> checked;
    RETURN_IF_ERROR(CheckWithFreshSchemas([&](Lookup lookup) -> Status {
      checked.clear();
      RequestSize size;
      for (const Op& op : ops) {
        ASSIGN_OR_RETURN(const auto schema, schemas_.Get(op.variable, lookup));
        ASSIGN_OR_RETURN(checked.emplace_back(), Check(op, schema->view(), size));
      }
      return OkStatus();
    }));
    const Status status = send(*cluster_, checked);
    // The server refused what our check passed, so the cached specs may be out of date.
    if (absl::IsInvalidArgument(status) || absl::IsNotFound(status)) schemas_.Forget();
    return status;
  }

  Status WriteWith(const v1::Membership* who, std::span<const WriteOp> ops,
                   std::optional<WriteId> id = std::nullopt) {
    return CheckAndSend<CheckedWrite>(ops,
                                      [&](Cluster& cluster, std::span<const CheckedWrite> writes) {
                                        return SendWrites(cluster, writes, who, id);
                                      });
  }

  // Close resets it, so use it only with a pass from gate_, or through coordinator_.
  std::unique_ptr<Cluster> cluster_;
  const size_t server_count_;
  const std::chrono::milliseconds timeout_;
  const DType wire_dtype_;
  Coordinator coordinator_;
  CallGate gate_;
  Mutex close_mutex_;  // Keeps two calls of Close from resetting cluster_ at once.
  SchemaCache schemas_{[this](std::string_view name) { return FetchSpec(name); }};
};

}  // namespace

StatusOr<std::unique_ptr<Client>> Client::Connect(std::string_view addresses,
                                                  const Options& options) {
  RETURN_IF_ERROR(CheckTimeout(options.timeout));
  ASSIGN_OR_RETURN(auto cluster, Cluster::Connect(addresses, options));
  return std::make_unique<GrpcClient>(std::move(cluster), options.wire_dtype);
}

}  // namespace sparsekv
