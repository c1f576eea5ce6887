#include "rpc/client/client_stats.h"

#include <algorithm>
#include <map>

namespace sparsekv {
namespace {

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

// Asks the first `servers` servers.
StatusOr<std::vector<v1::StatsReply>> Ask(const Cluster& cluster, const View& view, size_t servers,
                                          std::optional<std::string_view> name, bool specs_only) {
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
    calls.push_back(cluster.PlainCall(server, &view, "Stats", request, replies[server]));
  RETURN_IF_ERROR(cluster.Run(calls));
  for (const v1::StatsReply& reply : replies) {
    if (name && (reply.variables_size() != 1 || reply.variables(0).name() != *name))
      return DataLoss("the servers' reply does not describe \"{}\"", *name);
  }
  return replies;
}

}  // namespace

StatusOr<StoreStats> FetchStats(const Cluster& cluster, const View& view,
                                std::optional<std::string_view> name) {
  ASSIGN_OR_RETURN(const auto replies,
                   Ask(cluster, view, cluster.count(), name, /*specs_only=*/false));
  StoreStats stats{.servers = static_cast<uint32_t>(cluster.count())};
  std::map<std::string, VariableStats> variables;
  std::map<std::string, size_t> holders;
  for (size_t server = 0; server < cluster.count(); ++server) {
    RETURN_IF_ERROR(AddStats(replies[server], variables, stats));
    AddBackgroundErrors(replies[server], cluster.server(server), stats.background_errors);
    for (const v1::StatsReply::Variable& share : replies[server].variables())
      ++holders[share.name()];
  }
  // A variable that a plain gRPC client creates exists once it has reached every server.
  for (auto& [each, variable] : variables) {
    if (holders[each] == cluster.count()) stats.variables.push_back(std::move(variable));
  }
  return stats;
}

StatusOr<std::shared_ptr<const KnownSchema>> FetchSchema(const Cluster& cluster, const View& view,
                                                         std::string_view name) {
  // Servers that follow a save take up a new one at different times, so only one is asked.
  const size_t servers = view.servers[0].exempt ? 1 : cluster.count();
  ASSIGN_OR_RETURN(const auto replies, Ask(cluster, view, servers, name, /*specs_only=*/true));
  const std::string& json = replies[0].variables(0).spec();
  for (size_t server = 1; server < servers; ++server) {
    if (replies[server].variables(0).spec() == json) continue;
    return FailedPrecondition(
        "{} and {} have different specs for \"{}\", since it was created on each by itself; drop "
        "it",
        cluster.name(0), cluster.name(server), name);
  }
  ASSIGN_OR_RETURN(const VariableSpec spec, SpecFromJson(json));
  auto schema = std::make_shared<const KnownSchema>(spec);
  view.KeepSchema(name, schema);
  return schema;
}

}  // namespace sparsekv
