// `sparsekv inspect`, which reports a store's variables and sizes.
#include <nlohmann/json.hpp>

#include <unistd.h>

#include <cmath>
#include <thread>

#include "accessor/layout.h"
#include "base/sizes.h"
#include "engine/state/stopped_store.h"
#include "table/partition.h"
#include "tools/offline/commands.h"
#include "tools/offline/histograms.h"

namespace sparsekv {
namespace {

// The report is built as JSON. The text output is printed from that, so the two always agree.
using Report = nlohmann::ordered_json;

Report DescribeVariable(const VariableStats& variable) {
  const VariableSpec& spec = variable.spec;
  Report report{{"name", variable.name},
                {"spec", Report::parse(ToJson(spec))},
                {"steps", variable.steps},
                {"rows", variable.rows}};
  report["row_bytes"] = Layout(spec).payload_bytes;
  if (spec.admission) report["waiting_keys"] = variable.waiting_keys;
  if (spec.expiry || spec.accessor) {
    report["clock"] = static_cast<uint64_t>(variable.clock);
    report["clock_is_set"] = variable.clock_is_set;
  }
  return report;
}

Status DescribeServers(Store& store, bool histograms, Report& report) {
  ASSIGN_OR_RETURN(const StoreStats stats, store.Stats());
  report = {{"kind", "servers"},
            {"memory_bytes", stats.memory_bytes},
            {"budget_bytes", stats.budget_bytes},
            {"disk_bytes", stats.disk_bytes},
            {"log_bytes", stats.log_bytes},
            {"background_errors", Report::array()},
            {"variables", Report::array()}};
  for (const BackgroundError& error : stats.background_errors) {
    report["background_errors"].push_back({{"task", error.task},
                                           {"count", error.count},
                                           {"ongoing", error.ongoing},
                                           {"message", error.message}});
  }
  for (const VariableStats& variable : stats.variables) {
    report["variables"].push_back(DescribeVariable(variable));
    report["variables"].back().update({{"rows_in_memory", variable.rows_in_memory},
                                       {"rows_on_disk", variable.rows - variable.rows_in_memory},
                                       {"memory_bytes", variable.memory_bytes}});
    if (histograms && !variable.spec.shape)
      RETURN_IF_ERROR(
          AddHistograms(store, variable.name, variable.spec, report["variables"].back()));
  }
  return OkStatus();
}

Status DescribeSave(const StoreArgument& store, const SavedVariables& variables, bool histograms,
                    Report& report) {
  for (const auto& [name, saved] : variables) {
    Report variable = DescribeVariable({.name = name,
                                        .spec = saved.spec,
                                        .steps = saved.counters.steps,
                                        .rows = saved.rows,
                                        .waiting_keys = saved.waiting_keys,
                                        .clock = saved.counters.users_clock(),
                                        .clock_is_set = saved.counters.clock_is_set});
    if (!saved.rows_exact) variable["rows_are_at_most"] = true;
    uint64_t bytes = 0;
    for (const StoredFile& file : Manifest{.variables = {{name, saved}}}.Contents())
      bytes += file.bytes;
    variable.update({{"disk_bytes", bytes}, {"layers", saved.layers.size()}});
    if (histograms && !saved.spec.shape) {
      // The histograms need only a sample, so read just the first of `pieces` ranges of keys.
      const auto pieces =
          static_cast<uint32_t>(std::clamp<uint64_t>(saved.rows / kSampledRows, 1, kPartitions));
      ASSIGN_OR_RETURN(const auto piece, OpenToRead(store, name, {0, pieces}));
      RETURN_IF_ERROR(AddHistograms(*piece, name, saved.spec, variable));
    }
    report["variables"].push_back(std::move(variable));
  }
  return OkStatus();
}

Status DescribeDirectory(const StoreArgument& store, bool histograms, Report& report) {
  ASSIGN_OR_RETURN(const DirectorySummary summary, Summarize(Files(), store.location));
  report = {{"kind", summary.is_save ? "save" : "data directory"}, {"disk_bytes", summary.bytes}};
  if (summary.attachment_bytes) report["attachment_bytes"] = *summary.attachment_bytes;
  if (summary.log_records != 0) report["log_records"] = summary.log_records;
  report["variables"] = Report::array();
  if (summary.is_save) return DescribeSave(store, summary.variables, histograms, report);
  ASSIGN_OR_RETURN(const auto opened, OpenToRead(store));
  ASSIGN_OR_RETURN(const StoreStats stats, opened->Stats());
  for (const VariableStats& variable : stats.variables) {
    report["variables"].push_back(DescribeVariable(variable));
    if (histograms && !variable.spec.shape)
      RETURN_IF_ERROR(
          AddHistograms(*opened, variable.name, variable.spec, report["variables"].back()));
  }
  return OkStatus();
}

// Formats one value of the report. An object looks like a call: adagrad(lr=0.1, ...).
std::string Show(std::string_view key, const Report& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_unsigned())
    return key.ends_with("_bytes") ? FormatSize(value) : FormatCount(value);
  if (!value.is_object()) return value.dump();
  std::string settings;
  for (const auto& item : value.items()) {
    if (item.key() != "type")
      settings +=
          fmt::format("{}{}={}", settings.empty() ? "" : ", ", item.key(),
                      item.value().is_object() ? Show(key, item.value()) : item.value().dump());
  }
  return fmt::format("{}({})", value.at("type").get<std::string>(), settings);
}

void PrintFields(const Report& fields, std::string_view indent) {
  for (const auto& item : fields.items()) {
    if (item.key() == "name" || item.key() == "spec" || item.key() == "variables" ||
        item.key() == "norms" || item.key() == "ages" || item.key() == "background_errors")
      continue;
    std::string label =
        item.key() == "row_bytes" ? "each row" : item.key().substr(0, item.key().rfind("_bytes"));
    std::ranges::replace(label, '_', ' ');
    fmt::print("{}{:<16}{}\n", indent, label, Show(item.key(), item.value()));
  }
}

void Print(const Report& report, bool json) {
  // An error's message may hold a path that is not UTF-8.
  if (json)
    return fmt::print("{}\n", report.dump(-1, ' ', false, Report::error_handler_t::replace));
  PrintFields(report, "");
  for (const Report& error : report.value("background_errors", Report::array())) {
    fmt::print("\n{} {}\n", error["task"].get<std::string>(),
               error["ongoing"].get<bool>() ? "is failing" : "has failed, and works again");
    PrintFields({{"failures", error["count"]}, {"last_error", error["message"]}}, "  ");
  }
  if (report["variables"].empty()) fmt::print("\nno variables\n");
  for (const Report& variable : report["variables"]) {
    fmt::print("\n{}\n", variable["name"].get<std::string>());
    PrintFields(variable, "  ");
    PrintFields(variable["spec"], "  ");
    for (const char* histogram : {"norms", "ages"}) {
      if (variable.value(histogram, Report()).empty()) continue;
      fmt::print("  {}\n", histogram);
      PrintHistogram(variable[histogram]);
    }
  }
}

void AddRates(const Report& before, double seconds, Report& report) {
  for (Report& variable : report["variables"]) {
    for (const Report& old : before["variables"]) {
      if (old["name"] != variable["name"]) continue;
      const double steps = variable["steps"].get<double>() - old["steps"].get<double>();
      variable["steps_a_second"] = std::round(10 * std::max(steps, 0.0) / seconds) / 10;
    }
  }
}

}  // namespace

Status Inspect(const StoreArgument& store, bool json, double watch_seconds) {
  using Clock = std::chrono::steady_clock;
  std::unique_ptr<Store> servers;
  if (store.remote()) {
    ASSIGN_OR_RETURN(servers, OpenStore(store, IfMissing::kFail));
  }
  Report before;
  for (Clock::time_point last;;) {
    Report report;
    RETURN_IF_ERROR(servers ? DescribeServers(*servers, watch_seconds == 0, report)
                            : DescribeDirectory(store, watch_seconds == 0, report));
    const std::chrono::duration<double> since = Clock::now() - std::exchange(last, Clock::now());
    if (!before.is_null()) AddRates(before, since.count(), report);
    if (watch_seconds > 0 && !json)
      fmt::print("{}", isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[2J" : "\n");
    Print(report, json);
    if (watch_seconds == 0) return OkStatus();
    if (std::fflush(stdout) != 0) return IoError("cannot write to standard output");
    before = std::move(report);
    std::this_thread::sleep_for(std::chrono::duration<double>(watch_seconds));
  }
}

}  // namespace sparsekv
