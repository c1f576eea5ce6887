// Binds the opening of a store, and the calls on its variables.
#include "accessor/dense.h"
#include "base/files.h"
#include "base/sizes.h"
#include "engine/request/requests.h"
#include "engine/request/variable_plan.h"
#include "python/bindings.h"

namespace sparsekv::python {
namespace {

using Keys = Array<const int64_t>;
using ColumnsOut = std::vector<std::pair<std::string, nb::ndarray<nb::c_contig, nb::device::cpu>>>;
// The fields of ReadOp and WriteOp.
using Read = std::tuple<std::string, Keys, ColumnsOut, bool, std::optional<Array<uint8_t>>>;
using Write = std::tuple<WriteKind, std::string, Keys, ColumnsIn, std::optional<double>>;

StoreHandle Open(const LargeScaleKV::Options& options) {
  return StoreHandle(Call([&]() -> StatusOr<std::unique_ptr<LargeScaleKV>> {
    if (!options.dir.empty() || options.source) RETURN_IF_ERROR(Claim(Runtime::kRocksDb));
    return LargeScaleKV::Open(options);
  }));
}

StoreHandle Connect(const std::string& addresses, const Client::Options& options) {
  return StoreHandle(Call([&]() -> StatusOr<std::unique_ptr<Client>> {
    RETURN_IF_ERROR(Claim(Runtime::kGrpc));
    return Client::Connect(addresses, options);
  }));
}

void CreateSparse(const StoreHandle& self, const std::string& name, const std::string& json) {
  self.With([&](Store& store) -> Status {
    const StatusOr<VariableSpec> spec = SpecFromJson(json);
    RETURN_IF_ERROR(WithContext(spec.status(), fmt::format("variable \"{}\"", name)));
    return store.CreateSparse(name, *spec).status();
  });
}

// Parses JSON `fields` as those of a dummy spec, since only whole specs can be parsed.
StatusOr<VariableSpec> SpecWith(std::string_view fields, bool dense) {
  return SpecFromJson(
      fmt::format(R"({{"dim": 1, {}{}}})", dense ? R"("shape": [1], )" : "", fields));
}

void CreateDense(const StoreHandle& self, const std::string& name, const Shape& shape,
                 const Array<const float>& value, const std::string& json) {
  self.With([&](Store& store) -> Status {
    ASSIGN_OR_RETURN(const VariableSpec spec, SpecWith("\"optimizer\": " + json, /*dense=*/true));
    return store.CreateDense(name, shape, View(value), spec.optimizer).status();
  });
}

void Configure(const StoreHandle& self, const std::string& name,
               const std::vector<std::pair<std::string, std::string>>& fields) {
  self.With([&](Store& store) -> Status {
    ASSIGN_OR_RETURN(const VariableSpec present, store.Spec(name));
    SpecChanges changes;
    for (const auto& [field, json] : fields) {
      ASSIGN_OR_RETURN(const VariableSpec spec,
                       SpecWith(fmt::format("\"{}\": {}", field, json), present.shape.has_value()));
      if (field == "optimizer") changes.optimizer = spec.optimizer;
      if (field == "admission") changes.admission.emplace(spec.admission);
      if (field == "expiry") changes.expiry.emplace(spec.expiry);
    }
    return store.Configure(name, changes);
  });
}

uint64_t Shrink(const StoreHandle& self, const std::string& name, std::optional<int64_t> now,
                double min_norm, bool allow_jump) {
  return self.With([&](Store& store) { return store.Shrink(name, {now, min_norm, allow_jump}); });
}

void ReadAll(const StoreHandle& self, const std::vector<Read>& reads) {
  std::vector<ReadOp> ops;
  for (const auto& [name, keys, columns, zeros, found] : reads) {
    ReadOp& op = ops.emplace_back(
        ReadOp{name, ViewKeys(keys), {}, zeros ? Missing::kZeros : Missing::kInit});
    for (const auto& [column, values] : columns)
      op.columns.push_back({column, {static_cast<std::byte*>(values.data()), values.nbytes()}});
    if (found) op.found = View(*found);
  }
  self.With([&](Store& store) { return store.Read(ops); });
}

void WriteAll(const StoreHandle& self, const std::vector<Write>& writes,
              const std::vector<std::pair<const PlannedPush*, std::optional<double>>>& planned,
              std::optional<std::pair<uint64_t, uint64_t>> id) {
  std::vector<WriteOp> ops;
  ops.reserve(writes.size() + planned.size());
  for (const auto& [kind, name, keys, columns, lr] : writes)
    ops.push_back({kind, name, ViewKeys(keys), ViewColumns(columns), lr});
  for (const auto& [push, lr] : planned) ops.push_back(push->op(lr));
  self.With([&](Store& store) {
    return id ? store.WriteOnce({id->first, id->second}, ops) : store.Write(ops);
  });
}

nb::tuple Scan(const StoreHandle& self, const std::string& name,
               const std::vector<std::string>& columns, uint64_t position, bool waiting_keys) {
  ScanCursor cursor{.position = position, .waiting_keys = waiting_keys};
  ScanBatch batch = self.With([&](Store& store) { return store.Scan(name, columns, cursor); });
  nb::list arrays;
  for (std::vector<std::byte>& column : batch.columns)
    arrays.append(ToArray<uint8_t>(std::move(column)));
  return nb::make_tuple(ToArray<int64_t>(std::move(batch.keys)), arrays,
                        cursor.done ? std::nullopt : std::optional(cursor.position));
}

// Returns a variable's spec as JSON. It keeps the GIL if the spec is cached, since taking the GIL
// back can cost milliseconds.
nb::str KnownSpec(const StoreHandle& self, const std::string& name) {
  std::shared_ptr<const KnownSchema> schema;
  if (!self.inherited())
    schema = self.shared()->FindSchema(name, Store::Lookup::kCacheOnly).value_or(nullptr);
  if (!schema)
    schema =
        self.With([&](Store& store) { return store.FindSchema(name, Store::Lookup::kCacheFirst); });
  return nb::str(schema->json.data(), schema->json.size());
}

nb::dict ColumnWidths(const VariableSpec& spec) {
  nb::dict widths;
  for (const Column& column : ColumnsOf(spec)) widths[column.name.c_str()] = column.width;
  return widths;
}

nb::dict Describe(const VariableStats& variable) {
  nb::dict fields;
  fields["name"] = variable.name;
  fields["spec"] = ToJson(variable.spec);
  fields["columns"] = ColumnWidths(variable.spec);
  fields["steps"] = variable.steps;
  fields["rows"] = variable.rows;
  fields["rows_in_memory"] = variable.rows_in_memory;
  fields["memory_bytes"] = variable.memory_bytes;
  fields["disk_lookups"] = variable.disk_lookups;
  fields["waiting_keys"] = variable.waiting_keys;
  fields["clock"] = variable.clock;
  return fields;
}

nb::dict Stats(const StoreHandle& self, const std::optional<std::string>& name) {
  const StoreStats stats = self.With([&](Store& store) { return store.Stats(name); });
  nb::list variables;
  for (const VariableStats& variable : stats.variables) variables.append(Describe(variable));
  nb::dict errors;
  for (const BackgroundError& error : stats.background_errors)
    errors[error.task.c_str()] = nb::make_tuple(error.count, error.ongoing, ToBytes(error.message));
  nb::dict fields;
  fields["variables"] = variables;
  fields["background_errors"] = errors;
  fields["memory_bytes"] = stats.memory_bytes;
  fields["budget_bytes"] = stats.budget_bytes;
  fields["disk_bytes"] = stats.disk_bytes;
  fields["log_bytes"] = stats.log_bytes;
  return fields;
}

// The JSON "type" of each alternative of the variant.
template <typename... Settings>
std::vector<std::string> TypesOf(const std::variant<Settings...>& /*choice*/) {
  return {std::string(Settings::kName)...};
}

}  // namespace

nb::class_<StoreHandle> BindStore(nb::module_& module) {
  nb::enum_<Durability>(module, "Durability")
      .value("log", Durability::kLog)
      .value("sync", Durability::kSync)
      .value("none", Durability::kNone);
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("int8", DType::kInt8);
  nb::enum_<WriteKind>(module, "WriteKind")
      .value("push", WriteKind::kPush)
      .value("add", WriteKind::kAdd)
      .value("assign", WriteKind::kAssign)
      .value("erase", WriteKind::kErase)
      .value("insert", WriteKind::kInsert);
  nb::class_<Client::Options>(module, "ClientOptions")
      .def("__init__",
           [](Client::Options* self, double timeout, const std::string& token,
              const nb::bytes& tls_ca, const nb::bytes& tls_cert, const nb::bytes& tls_key,
              DType wire_dtype, bool shared_memory, const nb::bytes& token_file) {
             new (self) Client::Options{
                 FromSeconds(timeout), token,      FromBytes(tls_ca), FromBytes(tls_cert),
                 FromBytes(tls_key),   wire_dtype, shared_memory,     FromBytes(token_file)};
           });
  nb::class_<LargeScaleKV::Options>(module, "StoreOptions")
      .def("__init__",
           [](LargeScaleKV::Options* self, const nb::bytes& dir, uint64_t memory_bytes,
              Durability durability) {
             new (self) LargeScaleKV::Options{FromBytes(dir), memory_bytes, durability};
           })
      .def("set_source",
           [](LargeScaleKV::Options& self, const nb::bytes& path, bool follow, bool partial) {
             self.source = {.path = FromBytes(path), .follow = follow, .partial = partial};
           });
  module.def("parse_size",
             [](const std::string& text) { return Call([&] { return ParseSize(text); }); });
  module.def("check_local_path", [](const nb::bytes& path) {
    const std::string text = FromBytes(path);
    Call([&] { return CheckLocalPath(text); });
  });
  module.attr("optimizer_types") = TypesOf(Optimizer());
  module.attr("initializer_types") = TypesOf(Initializer());
  module.def("open", Open);
  module.def("connect", Connect);
  module.def("column_widths", [](const std::string& json) {
    return ColumnWidths(Call([&] { return SpecFromJson(json); }));
  });
  module.def("block_keys", [](const std::string& name, const Shape& shape) {
    return ToArray<int64_t>(DenseBlocks(shape).KeysOf(name));
  });

  nb::class_<StoreHandle> store(module, "Store");
  store.def("create_sparse", CreateSparse)
      .def("create_dense", CreateDense)
      .def("configure", Configure)
      .def("shrink", Shrink, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("read", ReadAll)
      .def("write", WriteAll, nb::arg(), nb::arg(), nb::arg().none())
      .def("scan", Scan)
      .def("known_spec", KnownSpec)
      .def("stats", Stats, nb::arg().none())
      .def("drop",
           [](const StoreHandle& self, const std::string& name) {
             self.With([&](Store& store) { return store.Drop(name); });
           })
      .def("prefetch",
           [](const StoreHandle& self, const std::string& name, const Keys& keys) {
             self.With([&](Store& store) { return store.Prefetch(name, ViewKeys(keys)); });
           })
      .def("close", [](const StoreHandle& self) {
        if (!self.inherited()) self.With([](Store& store) { return store.Close(); });
      });
  return store;
}

}  // namespace sparsekv::python
