#include "engine/state/activity.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/logging.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxQuotedBytes = 1000;

}  // namespace

std::string Quoted(std::string_view text) {
  return nlohmann::json(text.substr(0, kMaxQuotedBytes))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void Activity::LogStart() const {
  if (!who_.empty()) LogMessage(LogLevel::kInfo, fmt::format("{}, asked by {}", what_, who_));
}

void Activity::LogOutcome(const Status& outcome) const {
  if (who_.empty()) return;
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start_;
  std::string ending =
      outcome.ok() ? fmt::format("done in {:.3f} s", took.count())
                   : fmt::format("not done after {:.3f} s: {}", took.count(), MessageOf(outcome));
  // An error may repeat a client's path.
  std::ranges::replace_if(ending, [](unsigned char c) { return c < ' '; }, ' ');
  LogMessage(LogLevel::kInfo, fmt::format("{}, asked by {}: {}", what_, who_, ending));
}

}  // namespace sparsekv
