#include "rpc/server/handlers.h"

#include <nlohmann/json.hpp>

#include "base/sizes.h"
#include "rpc/replica/primary.h"
#include "rpc/wire/misdirected.h"

namespace sparsekv {
namespace {

// The limit for a request's fields other than keys and values. They grow many times when parsed.
constexpr size_t kMaxHeaderBytes = 2 * kMiB;
constexpr size_t kMaxCommandBytes = 256 * kMiB;
// The memory that a Scan needs for three copies of a batch: the engine's, the protobuf, and its
// bytes.
constexpr size_t kScanBytes = 24 * kMiB;
// How long a call waits for a lease that has lapsed, before its client is told to look elsewhere.
constexpr std::chrono::seconds kLeasePatience{1};

// For a client that keeps no view of the cluster, no change is too new.
uint64_t KnownStamp(const v1::Session& session) {
  return session.run() != 0 ? session.catalog_stamp() : UINT64_MAX;
}

Origin OriginOf(const v1::Session& session, const Incoming& message) {
  return {session.writer(),         session.sequence(), session.retry(),
          session.known_position(), message.deadline,   std::max(session.servers(), 1U),
          KnownStamp(session)};
}

// A client that keeps no view of the cluster just repeats its call.
Status ForClient(const v1::Session& session, const Status& status) {
  return session.run() != 0 ? status : UnlessStale(status, absl::StatusCode::kUnavailable);
}

Status CheckOwnClient(const v1::Session& session) {
  if (session.protocol_version() >= kProtocolVersion) return OkStatus();
  return FailedPrecondition(
      "this client is older than the server, which speaks version {} of the protocol; upgrade the "
      "client to save, load, configure, shrink or join other trainers",
      kProtocolVersion);
}

Handlers::Reply Acknowledgement(const v1::Session& session, const StatusOr<Receipt>& receipt,
                                const Primary* primary, bool step_applied = false) {
  RETURN_IF_ERROR(ForClient(session, receipt.status()));
  v1::WriteReply reply;
  reply.set_step_applied(step_applied);
  reply.set_without_etcd(primary != nullptr && primary->MayBeReplaced());
  ToProto(*receipt, *reply.mutable_receipt());
  return Pack(reply);
}

JobRules RulesFor(const Path& save_root, const std::shared_ptr<GroupHost>& groups,
                  const std::shared_ptr<Primary>& primary) {
  JobRules rules{save_root, std::bind_front(&GroupHost::AdmitLoad, groups)};
  if (primary) rules.rearrange = std::bind_front(&Primary::Rearrange, primary, groups);
  return rules;
}

Status WrongLength(std::string_view field, size_t given, size_t described) {
  return InvalidArgument("the request has {} bytes of {}, and describes {}", given, field,
                         described);
}

// Collects a request's keys or values, which may arrive in several pieces, in one aligned array.
// Fill appends a piece. Once the array is full, Take hands out consecutive ranges of it.
template <typename T>
class Assembly {
 public:
  Assembly(std::string_view field, size_t count) : field_(field), array_(count) {}

  Status Fill(Chain& piece) {
    if (piece.size() > array_.span().size_bytes() - filled_)
      return Mismatch(filled_ + piece.size());
    const size_t offset = std::exchange(filled_, filled_ + piece.size());
    piece.Read(reinterpret_cast<std::byte*>(array_.data()) + offset, piece.size());
    return OkStatus();
  }
  Status CheckFull() const {
    return filled_ == array_.span().size_bytes() ? OkStatus() : Mismatch(filled_);
  }
  Status FillAll(Chain& piece) {
    RETURN_IF_ERROR(Fill(piece));
    return CheckFull();
  }
  std::span<const T> Take(size_t count) {
    return array_.span().subspan(std::exchange(taken_, taken_ + count), count);
  }

 private:
  Status Mismatch(size_t given) const {
    return WrongLength(field_, given, array_.span().size_bytes());
  }

  std::string_view field_;
  Buffer<T> array_;
  size_t filled_ = 0;
  size_t taken_ = 0;
};

}  // namespace

// One request's claim on Server::Options::in_flight_bytes. The destructor releases it.
class Handlers::Allowance {
 public:
  explicit Allowance(Handlers& owner)
      : in_flight_(owner.bytes_in_flight_), limit_(owner.max_bytes_in_flight_) {}
  Allowance(const Allowance&) = delete;
  Allowance& operator=(const Allowance&) = delete;
  ~Allowance() { *in_flight_ -= bytes_; }

  Status CheckEverFits(size_t bytes) const {
    if (bytes <= limit_) return OkStatus();
    return ResourceExhausted(
        "the call has {}, and the server allows {} in flight; split it, or raise --in-flight",
        FormatSize(bytes), FormatSize(limit_));
  }

  Status Take(size_t bytes) {
    RETURN_IF_ERROR(CheckEverFits(bytes_ + bytes));
    bytes_ += bytes;
    if (in_flight_->fetch_add(bytes) + bytes <= limit_) return OkStatus();
    return Unavailable("the server has more than {} of requests in flight", FormatSize(limit_));
  }

 private:
  const std::shared_ptr<std::atomic<size_t>> in_flight_;
  const size_t limit_;
  size_t bytes_ = 0;
};

Handlers::Handlers(Engine& engine, std::shared_ptr<Primary> primary,
                   std::shared_ptr<GroupHost> groups, const Path& save_root,
                   size_t max_bytes_in_flight, KeyCounts& key_counts)
    : primary_(std::move(primary)),
      engine_(engine),
      groups_(std::move(groups)),
      jobs_(engine.NewJobs(RulesFor(save_root, groups_, primary_))),
      max_bytes_in_flight_(max_bytes_in_flight),
      key_counts_(key_counts) {}

Handlers::Reply Handlers::Run(std::string_view method, absl::FunctionRef<Reply(Handlers&)> handle) {
  if (!primary_) return handle(*this);
  const bool is_control = method == "Hello" || method == "Step";
  // Step itself checks which job it is.
  const uint64_t job = method == "Step" ? Primary::kAnyJob : 0;
  RETURN_IF_ERROR(primary_->CheckLease(kLeasePatience, job));
  // Our clients then form a new view, and so find the loss.
  if (!is_control && primary_->standing_in())
    return Stale("its share has no copy in sync left; call load_all or accept_loss");
  Reply reply = handle(*this);
  // These replies describe changes that other calls have logged, and that a backup may still lack.
  const Status durable = is_control || method == "Stats" ? engine_.AwaitDurable() : OkStatus();
  RETURN_IF_ERROR(primary_->CheckLease(kLeasePatience, job));
  RETURN_IF_ERROR(durable);
  return reply;
}

template <typename Request>
StatusOr<Payload> Handlers::Accept(const Incoming& message, Request& request) {
  constexpr size_t kLimit = std::is_same_v<Request, v1::StepRequest> ? kMaxMessageBytes
                            : std::is_same_v<Request, v1::GroupRequest>
                                ? kMaxGroupMessageBytes + kKiB
                                : kMaxHeaderBytes;
  ASSIGN_OR_RETURN(Payload payload, Unpack(message.bytes, request, kLimit));
  const v1::Session& session = request.session();
  const LargeScaleKV::Options& self = engine_.options();
  if (session.server_count() != 0 && (session.server_count() != self.server_count ||
                                      session.server_index() != self.server_index)) {
    const Status other =
        FailedPrecondition("this is now server {} of {}, not {} of {}", self.server_index,
                           self.server_count, session.server_index(), session.server_count());
    return primary_ ? Misdirected(MessageOf(other)) : other;
  }
  if (std::is_same_v<Request, v1::StepRequest> || session.has_membership())
    RETURN_IF_ERROR(CheckOwnClient(session));
  RETURN_IF_ERROR(engine_.CheckRun(session.run()));
  for (const v1::Receipt& receipt : session.receipts())
    RETURN_IF_ERROR(engine_.CheckReceipt(FromProto(receipt)));
  return payload;
}

Status Handlers::CheckView(const v1::Session& session, std::optional<std::string_view> variable) {
  return ForClient(session, engine_.CheckUnchanged(variable, KnownStamp(session)));
}

template <typename Section>
Status Handlers::Measure(const v1::Session& session, const Section& section, RequestSize& size,
                         WireColumns& out) {
  if (!v1::DType_IsValid(section.weights_dtype()))
    return InvalidArgument("unknown dtype {}", static_cast<int>(section.weights_dtype()));
  const auto schema = engine_.FindSchema(section.variable(), Store::Lookup::kCacheFirst);
  RETURN_IF_ERROR(CheckView(session, section.variable()));
  RETURN_IF_ERROR(schema.status());
  const std::vector<Column>& columns = (*schema)->columns;
  if (section.dim() != 0 && section.dim() != columns[0].width) {
    return InVariable(InvalidArgument("its dim is {}, not {}", columns[0].width, section.dim()),
                      section.variable());
  }
  size_t bytes_per_key = 0;
  for (const std::string& name : section.columns()) {
    // Any push may carry counts, even to a variable that has no such column.
    const StatusOr<ColumnPlace> place =
        name == kCount ? ColumnPlace{.bytes = sizeof(double)} : FindColumn(columns, name);
    RETURN_IF_ERROR(InVariable(place.status(), section.variable()));
    out.Add(place->bytes * section.key_count(),
            name == kWeights ? static_cast<DType>(section.weights_dtype()) : DType::kFloat32);
    bytes_per_key += place->bytes;
  }
  return size.Add(section.key_count(), bytes_per_key);
}

Handlers::Reply Handlers::Hello(const Incoming& message) {
  v1::HelloRequest request;
  RETURN_IF_ERROR(Accept(message, request).status());
  Evidence evidence;
  for (const v1::Receipt& receipt : request.receipts())
    evidence.receipts.push_back(FromProto(receipt));
  for (const auto& [writer, sequence] : request.sequences_by_writer())
    evidence.witnesses[writer] = sequence;
  ASSIGN_OR_RETURN(const Standing standing, engine_.DescribeStanding(evidence));
  v1::HelloReply reply;
  reply.set_protocol_version(kProtocolVersion);
  reply.set_server_index(engine_.options().server_index);
  reply.set_server_count(engine_.options().server_count);
  reply.set_position(standing.position);
  reply.set_standing(Encode(standing).dump());
  return Pack(reply);
}

Handlers::Reply Handlers::Create(const Incoming& message) {
  v1::CreateRequest request;
  ASSIGN_OR_RETURN(Payload payload, Accept(message, request));
  const StatusOr<VariableSpec> spec = SpecFromJson(request.spec());
  RETURN_IF_ERROR(InVariable(spec.status(), request.variable()));
  Allowance allowance(*this);
  RETURN_IF_ERROR(allowance.Take(payload.keys.size() + payload.values.size()));
  const size_t key_count = payload.keys.size() / sizeof(Key);
  Assembly<Key> keys("keys", key_count);
  RETURN_IF_ERROR(keys.FillAll(payload.keys));

  const Buffer<std::byte> values(payload.values.size());
  payload.values.Read(values.data(), values.size());
  WriteOp first{WriteKind::kAssign, request.variable(), keys.Take(key_count)};
  size_t described = 0;
  for (const std::string& name : request.columns()) {
    ASSIGN_OR_RETURN(const ColumnPlace place, FindColumn(ColumnsOf(*spec), name));
    const size_t offset = std::exchange(described, described + key_count * place.bytes);
    if (described <= values.size())
      first.columns.push_back({name, values.span().subspan(offset, described - offset)});
  }
  if (described != values.size()) return WrongLength("values", values.size(), described);
  const bool has_rows = key_count != 0 || !first.columns.empty();
  const Activity activity("create of " + Quoted(request.variable()), message.peer());
  const StatusOr<Receipt> receipt = engine_.CreateFrom(
      OriginOf(request.session(), message), request.variable(), *spec, has_rows ? &first : nullptr);
  activity.LogOutcome(receipt.status());
  return Acknowledgement(request.session(), receipt, primary_.get());
}

Handlers::Reply Handlers::Drop(const Incoming& message) {
  v1::DropRequest request;
  RETURN_IF_ERROR(Accept(message, request).status());
  const Activity activity("drop of " + Quoted(request.variable()), message.peer());
  const StatusOr<Receipt> receipt =
      engine_.DropFrom(OriginOf(request.session(), message), request.variable());
  activity.LogOutcome(receipt.status());
  return Acknowledgement(request.session(), receipt, primary_.get());
}

Handlers::Reply Handlers::Stats(const Incoming& message) {
  v1::StatsRequest request;
  RETURN_IF_ERROR(Accept(message, request).status());
  const auto name =
      request.has_variable() ? std::optional<std::string_view>(request.variable()) : std::nullopt;
  StatusOr<StoreStats> described = engine_.Describe(name, !request.specs_only());
  RETURN_IF_ERROR(CheckView(request.session(), name));
  ASSIGN_OR_RETURN(const StoreStats stats, std::move(described));
  v1::StatsReply reply;
  for (const VariableStats& variable : stats.variables) {
    v1::StatsReply::Variable& out = *reply.add_variables();
    out.set_name(variable.name);
    out.set_spec(ToJson(variable.spec));
    out.set_steps(variable.steps);
    out.set_rows(variable.rows);
    out.set_rows_in_memory(variable.rows_in_memory);
    out.set_memory_bytes(variable.memory_bytes);
    out.set_disk_lookups(variable.disk_lookups);
    out.set_waiting_keys(variable.waiting_keys);
    out.set_clock(variable.clock);
    out.set_clock_is_set(variable.clock_is_set);
    out.set_rounded_writes(variable.rounded_writes);
    out.set_stored_seed(variable.stored_seed);
  }
  for (const BackgroundError& error : stats.background_errors) {
    v1::StatsReply::BackgroundError& out = *reply.add_background_errors();
    out.set_task(error.task);
    out.set_count(error.count);
    out.set_ongoing(error.ongoing);
    out.set_message(error.message);
  }
  reply.set_memory_bytes(stats.memory_bytes);
  reply.set_budget_bytes(stats.budget_bytes);
  reply.set_disk_bytes(stats.disk_bytes);
  reply.set_log_bytes(stats.log_bytes);
  return Pack(reply);
}

Handlers::Reply Handlers::Read(const Incoming& message) {
  v1::ReadRequest request;
  ASSIGN_OR_RETURN(Payload payload, Accept(message, request));
  RequestSize size;
  WireColumns columns;
  size_t key_count = 0;
  size_t found_count = 0;
  for (const auto& section : request.sections()) {
    RETURN_IF_ERROR(Measure(request.session(), section, size, columns));
    key_count += section.key_count();
    found_count += section.report_found() ? section.key_count() : 0;
  }
  const auto allowance = std::make_shared<Allowance>(*this);
  RETURN_IF_ERROR(allowance->Take(size.bytes() + (columns.narrows() ? columns.wire_bytes() : 0)));
  key_counts_.read += key_count;
  Assembly<Key> keys("keys", key_count);
  RETURN_IF_ERROR(keys.FillAll(payload.keys));

  const size_t reply_bytes = columns.wire_bytes() + found_count;
  const Outgoing values =
      reply_bytes != 0 && reply_bytes <= message.reply_memory.size()
          ? Outgoing(message.reply_memory.first(reply_bytes))
          : Outgoing(reply_bytes, message.reply_claim != nullptr ? nullptr : allowance);
  if (message.reply_claim != nullptr) *message.reply_claim = allowance;
  const Buffer<std::byte> wide(columns.narrows() ? columns.wide_bytes() : 0);
  std::byte* next_value = columns.narrows() ? wide.data() : values.bytes().data();
  size_t column = 0;
  auto* next_found = reinterpret_cast<uint8_t*>(values.bytes().last(found_count).data());
  std::vector<ReadOp> ops;
  // These make the engine prefetch whole records. It writes places into them, which are of no use
  // here, and may do so for several sections at once.
  std::list<KeyNotes> before_push;
  for (const auto& section : request.sections()) {
    ReadOp& op =
        ops.emplace_back(ReadOp{section.variable(),
                                keys.Take(section.key_count()),
                                {},
                                section.zeros_if_missing() ? Missing::kZeros : Missing::kInit});
    for (const std::string& name : section.columns()) {
      op.columns.push_back({name, {next_value, columns.bytes(column)}});
      next_value += columns.bytes(column++);
    }
    op.found = {next_found, section.report_found() ? op.keys.size() : 0};
    next_found += op.found.size();
    if (section.will_push()) op.notes = &before_push.emplace_back(KeyNotes{.will_push = true});
  }
  const StatusOr<uint64_t> save = engine_.ReadSave(ops, request.save());
  for (const ReadOp& op : ops) RETURN_IF_ERROR(CheckView(request.session(), op.variable));
  RETURN_IF_ERROR(save.status());
  if (columns.narrows()) columns.ToWire(wide.data(), values.bytes().data());
  v1::ReadReply reply;
  reply.set_save(*save);
  if (*save != 0) reply.set_latest_save(engine_.saves_on_offer().latest);
  return Pack(reply, {}, values);
}

Handlers::Reply Handlers::Show(const Incoming& message) {
  v1::ShowRequest request;
  RETURN_IF_ERROR(Accept(message, request).status());
  // An attachment may have a gigabyte, and this copy of it has no allowance, so make one at a time.
  std::optional<MutexLock> one_at_a_time;
  if (request.with_attachment()) one_at_a_time.emplace(attachment_mutex_);
  ASSIGN_OR_RETURN(const ShownSave shown, engine_.Shown(request.save(), request.with_attachment()));
  const SavesOnOffer offer = engine_.saves_on_offer();
  v1::ShowReply reply;
  reply.set_save(shown.id);
  reply.set_has_attachment(shown.attachment.has_value());
  reply.set_latest_save(offer.latest != 0 ? offer.latest : shown.id);
  reply.set_previous_save(offer.previous);
  if (!shown.attachment) return Pack(reply);
  const auto allowance = std::make_shared<Allowance>(*this);
  RETURN_IF_ERROR(allowance->Take(shown.attachment->size()));
  const Outgoing attachment(shown.attachment->size(), allowance);
  std::ranges::copy(AsBytes(*shown.attachment), attachment.bytes().begin());
  return Pack(reply, {}, attachment);
}

Handlers::Reply Handlers::Write(const Incoming& message) {
  return WriteStream(message, [](grpc::ByteBuffer&) { return false; });
}

Handlers::Reply Handlers::WriteStream(const Incoming& first, NextMessage next) {
  v1::WriteRequest request;
  ASSIGN_OR_RETURN(Payload payload, Accept(first, request));
  RequestSize size;
  WireColumns columns;
  size_t key_count = 0;
  for (const auto& section : request.sections()) {
    if (!v1::WriteRequest::Kind_IsValid(section.kind()))
      return InvalidArgument("unknown kind of write {}", static_cast<int>(section.kind()));
    RETURN_IF_ERROR(Measure(request.session(), section, size, columns));
    key_count += section.key_count();
  }
  // The arrays below use no memory until they are filled, so a stream is charged piece by piece.
  Allowance allowance(*this);
  RETURN_IF_ERROR(
      allowance.CheckEverFits(size.bytes() + (columns.narrows() ? columns.wire_bytes() : 0)));
  Assembly<Key> keys("keys", key_count);
  Assembly<std::byte> values("values", columns.wire_bytes());
  for (grpc::ByteBuffer message;;) {
    RETURN_IF_ERROR(allowance.Take(payload.keys.size() + payload.values.size()));
    RETURN_IF_ERROR(keys.Fill(payload.keys));
    RETURN_IF_ERROR(values.Fill(payload.values));
    if (!next(message)) break;
    v1::WriteRequest piece;
    ASSIGN_OR_RETURN(payload, Unpack(message, piece, kMaxHeaderBytes));
    if (piece.sections_size() != 0)
      return InvalidArgument("only a stream's first message may have sections");
  }
  RETURN_IF_ERROR(keys.CheckFull());
  RETURN_IF_ERROR(values.CheckFull());
  const std::byte* next_value = values.Take(columns.wire_bytes()).data();
  Buffer<std::byte> wide;
  if (columns.narrows()) {
    RETURN_IF_ERROR(allowance.Take(columns.wide_bytes()));
    wide = Buffer<std::byte>(columns.wide_bytes());
    columns.FromWire(std::exchange(next_value, wide.data()), wide.data());
  }
  size_t column = 0;

  std::vector<WriteOp> ops;
  for (const auto& section : request.sections()) {
    WriteOp& op = ops.emplace_back(WriteOp{static_cast<WriteKind>(section.kind()),
                                           section.variable(), keys.Take(section.key_count())});
    for (const std::string& name : section.columns()) {
      op.columns.push_back({name, {next_value, columns.bytes(column)}});
      next_value += columns.bytes(column++);
    }
    if (section.has_lr()) op.lr = section.lr();
  }
  key_counts_.written += key_count;
  const v1::Session& session = request.session();
  const Origin origin = OriginOf(session, first);
  if (!session.has_membership())
    return Acknowledgement(session, engine_.WriteFrom(origin, ops), primary_.get());
  const StatusOr<GroupHost::Written> written = groups_->Write(session.membership(), origin, ops);
  if (!written.ok()) return ForClient(session, written.status());
  return Acknowledgement(session, written->receipt, primary_.get(), written->step_applied);
}

Handlers::Reply Handlers::Prefetch(const Incoming& message) {
  v1::PrefetchRequest request;
  ASSIGN_OR_RETURN(Payload payload, Accept(message, request));
  Allowance allowance(*this);
  RETURN_IF_ERROR(allowance.Take(payload.keys.size()));
  const size_t count = payload.keys.size() / sizeof(Key);
  Assembly<Key> keys("keys", count);
  RETURN_IF_ERROR(keys.FillAll(payload.keys));
  RETURN_IF_ERROR(CheckView(request.session(), request.variable()));
  RETURN_IF_ERROR(engine_.Prefetch(request.variable(), keys.Take(count)));
  return Pack(v1::PrefetchReply());
}

Handlers::Reply Handlers::Scan(const Incoming& message) {
  v1::ScanRequest request;
  RETURN_IF_ERROR(Accept(message, request).status());
  const std::vector<std::string> columns(request.columns().begin(), request.columns().end());
  Allowance allowance(*this);
  RETURN_IF_ERROR(allowance.Take(kScanBytes));
  ScanCursor cursor{.position = request.cursor(), .waiting_keys = request.waiting_keys()};
  StatusOr<ScanBatch> scanned = engine_.Scan(request.variable(), columns, cursor);
  RETURN_IF_ERROR(CheckView(request.session(), request.variable()));
  ASSIGN_OR_RETURN(const ScanBatch batch, std::move(scanned));
  v1::ScanReply reply;
  reply.set_cursor(cursor.position);
  reply.set_done(cursor.done);
  reply.set_keys(std::string(AsText(std::as_bytes(std::span(batch.keys)))));
  for (const auto& column : batch.columns) reply.add_columns(std::string(AsText(column)));
  return Pack(reply);
}

Handlers::Reply Handlers::Step(const Incoming& message) {
  v1::StepRequest request;
  RETURN_IF_ERROR(Accept(message, request).status());
  if (!v1::StepRequest::Action_IsValid(request.action()))
    return InvalidArgument("unknown action {}", static_cast<int>(request.action()));
  if (request.job() == Primary::kAnyJob) return InvalidArgument("no job may have that id");
  if (request.command().json().size() > kMaxCommandBytes)
    return InvalidArgument("a command may have {} MiB at most", kMaxCommandBytes / kMiB);
  PhaseRequest phase{.job = request.job(),
                     .phase = request.step(),
                     .action = static_cast<PhaseRequest::Action>(request.action()),
                     .peer = message.peer()};
  if (request.has_command()) phase.command = FromProto(request.command());
  ASSIGN_OR_RETURN(const PhaseReply result, jobs_->RunPhase(std::move(phase)));
  if (primary_) RETURN_IF_ERROR(primary_->CheckLease(kLeasePatience, request.job()));
  v1::StepReply reply;
  if (result.message) ToProto(*result.message, *reply.mutable_message());
  reply.set_rows_done(result.rows_done);
  reply.set_without_etcd(primary_ && primary_->MayBeReplaced());
  return Pack(reply);
}

Handlers::Reply Handlers::Meet(const Incoming& message) {
  v1::GroupRequest request;
  RETURN_IF_ERROR(Accept(message, request).status());
  ASSIGN_OR_RETURN(const v1::GroupReply reply, groups_->Meet(request));
  return Pack(reply);
}

// A request to Await may have come just before the last EndWaits.
Handlers::~Handlers() {
  if (primary_) groups_->EndWaits(/*all=*/true);
}

void Handlers::Await(const Incoming& message, const std::function<void(const Reply&)>& answer) {
  v1::GroupRequest request;
  // It must not block, so it has no patience.
  const auto check_lease = [primary = primary_] {
    if (primary && primary->standing_in()) return Misdirected("its share has no copy in sync left");
    return primary ? primary->CheckLease({}) : OkStatus();
  };
  const Status accepted = Accept(message, request).status();
  if (const Status lease = check_lease(); !lease.ok() || !accepted.ok())
    return answer(lease.ok() ? accepted : lease);
  groups_->Await(std::move(request), [answer, check_lease](const GroupHost::Reply& reply) {
    if (const Status lease = check_lease(); !lease.ok()) return answer(lease);
    answer(reply.ok() ? Reply(Pack(*reply)) : reply.status());
  });
}

}  // namespace sparsekv
