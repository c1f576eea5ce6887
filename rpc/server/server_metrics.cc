#include "rpc/server/server_metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <algorithm>

#include "base/background_errors.h"
#include "base/mutex.h"
#include "rpc/replica/replica.h"
#include "rpc/wire/addresses.h"
#include "rpc/wire/security.h"

namespace sparsekv {
namespace {

using prometheus::MetricType;

bool NeedsPassword(const Server::Options& options) {
  return !options.insecure && !IsLoopback(options.metrics);
}

// The figures of one scrape.
class Scrape {
 public:
  void Add(const std::string& name, const char* help, double value,
           std::vector<prometheus::ClientMetric::Label> labels = {}) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    auto& family =
        families_.try_emplace(name, prometheus::MetricFamily{"sparsekv_" + name, help, type})
            .first->second;
    family.metric.push_back({.label = std::move(labels), .counter = {value}, .gauge = {value}});
  }

  void AddRole(const Replica::Figures& figures) {
    for (const char* role : {"primary", "backup", "syncing", "spare", "stand-in"})
      Add("role", "1 for the server's role", figures.role == role ? 1 : 0, {{"role", role}});
    Add("copies_in_sync", "Copies of the server's share", figures.copies_in_sync);
    Add("copies_wanted", "Copies that each share should have", figures.copies_wanted);
    Add("takeovers_total", "Times that the server took over its share", figures.takeovers);
    Add("backups_dropped_total", "Backups that the server dropped", figures.backups_dropped);
    Add("rebuilds_total", "Times that the server's copy was found wrong", figures.rebuilds);
    Add("etcd_up", "1 if the latest call to etcd worked", figures.reaches_etcd ? 1 : 0);
    Add("backup_lag_records", "Log records that the primary's furthest backup lacks",
        figures.backup_lag_records);
    Add("backup_lag_seconds", "How long a backup's oldest unapplied record has waited",
        figures.apply_lag.count());
  }

  void AddStore(Engine& engine, const KeyCounts& counts) {
    const StatusOr<StoreStats> stats = engine.Stats();
    if (!stats.ok()) return;
    double disk_lookups = 0;
    for (const VariableStats& each : stats->variables) {
      const prometheus::ClientMetric::Label name{"variable", each.name};
      Add("rows", "Rows in each tier", each.rows_in_memory, {name, {"tier", "memory"}});
      Add("rows", "", each.rows - each.rows_in_memory, {name, {"tier", "disk"}});
      Add("steps_total", "Optimizer steps", each.steps, {name});
      Add("disk_lookups_total", "Keys sought on disk", each.disk_lookups, {name});
      disk_lookups += each.disk_lookups;
    }
    Add("keys_total", "Keys in clients' calls", counts.read, {{"call", "read"}});
    Add("keys_total", "", counts.written, {{"call", "write"}});
    if (const double keys = counts.read + counts.written; keys != 0)
      Add("hit_ratio", "Share of keys not sought on disk", std::max(0.0, 1 - disk_lookups / keys));
    Add("bytes", "Bytes in each tier", stats->memory_bytes, {{"tier", "memory"}});
    Add("bytes", "", stats->disk_bytes, {{"tier", "disk"}});
    Add("budget_bytes", "The memory budget", stats->budget_bytes);
    Add("log_bytes", "Bytes of log since the last recovery point", stats->log_bytes);
    if (const auto age = engine.AgeOfLastSave())
      Add("last_save_age_seconds", "Time since this server committed a save", age->count());
    if (const auto ages = engine.follower_ages()) {
      Add("follower_staleness_seconds", "How long the follower has lacked the latest save",
          ages->behind.count());
      if (ages->since_switch)
        Add("follower_save_age_seconds", "Time since the follower took up a new save",
            ages->since_switch->count());
    }
    // Every task has its series from the start, so that an alert sees the first failure as a rise.
    for (const std::string_view task : kBackgroundTaskNames) {
      const auto found = std::ranges::find(stats->background_errors, task, &BackgroundError::task);
      const BackgroundError error =
          found != stats->background_errors.end() ? *found : BackgroundError();
      const prometheus::ClientMetric::Label name{"task", std::string(task)};
      Add("background_failures_total", "Failed attempts at background work", error.count, {name});
      Add("background_failing", "1 if the latest attempt failed", error.ongoing ? 1 : 0, {name});
    }
  }

  std::vector<prometheus::MetricFamily> Finish() {
    std::vector<prometheus::MetricFamily> list;
    list.reserve(families_.size());
    for (auto& entry : families_) list.push_back(std::move(entry.second));
    return list;
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

class StoreFigures final : public prometheus::Collectable {
 public:
  explicit StoreFigures(ServerMetrics::Sources sources) : sources_(sources) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Scrape scrape;
    if (sources_.replica == nullptr) {
      scrape.AddStore(*sources_.store, sources_.keys);
    } else {
      scrape.AddRole(sources_.replica->figures());
      if (const auto store = sources_.replica->copy().store())
        scrape.AddStore(*store, sources_.keys);
    }
    return scrape.Finish();
  }

 private:
  const ServerMetrics::Sources sources_;
};

class PrometheusMetrics final : public ServerMetrics {
 public:
  // Throws if it cannot listen.
  PrometheusMetrics(Sources sources, const Server::Options& options, const TokenRules& tokens)
      : figures_(std::make_shared<StoreFigures>(sources)), exposer_(options.metrics) {
    if (NeedsPassword(options)) {
      exposer_.RegisterAuth([tokens](const std::string&, const std::string& password) {
        return tokens.AccessOf(password) != Access::kNone;
      });
    }
    exposer_.RegisterCollectable(figures_);
    exposer_.RegisterCollectable(registry_);
    address_ = fmt::format("{}:{}", HostOf(options.metrics), exposer_.GetListeningPorts().at(0));
  }

  void NoteCall(std::string_view method, absl::StatusCode code,
                std::chrono::duration<double> time) override {
    static const prometheus::Histogram::BucketBoundaries seconds{
        1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60};
    const std::string name(method);
    calls_.Add({{"method", name}, {"code", absl::StatusCodeToString(code)}}).Increment();
    latencies_.Add({{"method", name}}, seconds).Observe(time.count());
  }

  const std::string& address() const override { return address_; }

 private:
  const std::shared_ptr<StoreFigures> figures_;
  const std::shared_ptr<prometheus::Registry> registry_ = std::make_shared<prometheus::Registry>();
  prometheus::Family<prometheus::Counter>& calls_ =
      prometheus::BuildCounter().Name("sparsekv_calls_total").Help("Calls").Register(*registry_);
  prometheus::Family<prometheus::Histogram>& latencies_ = prometheus::BuildHistogram()
                                                              .Name("sparsekv_call_seconds")
                                                              .Help("Time in the server")
                                                              .Register(*registry_);
  prometheus::Exposer exposer_;
  std::string address_;
};

}  // namespace

Status ServerMetrics::Check(const Server::Options& options) {
  // The HTTP server would accept a list of addresses, but CheckExposure checks only one.
  if (options.metrics.find(',') != std::string::npos)
    return InvalidArgument("metrics take one address, not {}", options.metrics);
  if (UnixPathOf(options.metrics))
    return InvalidArgument("metrics need HOST:PORT, not {}", options.metrics);
  RETURN_IF_ERROR(CheckExposure(options.metrics, options));
  if (NeedsPassword(options) && !options.tls_cert.empty()) {
    return InvalidArgument(
        "scrapes of {} would send the token without TLS; serve metrics on loopback, or openly with "
        "--insecure",
        options.metrics);
  }
  return OkStatus();
}

StatusOr<std::unique_ptr<ServerMetrics>> ServerMetrics::Start(Sources sources,
                                                              const Server::Options& options,
                                                              const TokenRules& tokens) {
  // Keeps two starts apart, since the HTTP library sets itself up on first use without a lock.
  static Mutex starting;
  const MutexLock lock(starting);
  try {
    return std::make_unique<PrometheusMetrics>(sources, options, tokens);
  } catch (const std::exception&) {
    return Unavailable(
        "cannot serve metrics on {}: the port is in use, or the address is not this machine's",
        options.metrics);
  }
}

}  // namespace sparsekv
