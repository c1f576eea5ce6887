#include "tools/serve/server_log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "sparsekv/logging.h"

namespace sparsekv {
namespace {

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  return level == LogLevel::kInfo      ? spdlog::level::info
         : level == LogLevel::kWarning ? spdlog::level::warn
                                       : spdlog::level::err;
}

// A message may quote a path that is not UTF-8.
std::string AsJsonString(std::string_view message) {
  return Json(message).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

ServerLog::ServerLog(LogFormat format) {
  const auto log = std::make_shared<spdlog::logger>(
      "sparsekv", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  if (format == LogFormat::kJson) {
    log->set_pattern(R"({"time": "%Y-%m-%dT%H:%M:%S.%eZ", "level": "%l", "message": %v})",
                     spdlog::pattern_time_type::utc);
  }
  SetLogCallback([log, format](LogLevel level, std::string_view message) {
    log->log(ToSpdlog(level), "{}",
             format == LogFormat::kJson ? AsJsonString(message) : std::string(message));
  });
}

ServerLog::~ServerLog() { SetLogCallback(nullptr); }

}  // namespace sparsekv
