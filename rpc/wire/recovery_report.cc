#include "rpc/wire/recovery_report.h"

#include <fmt/format.h>

#include <sstream>

namespace sparsekv {

std::string RecoveryReport::Encode() const {
  return fmt::format("{} {} {}", id, advances, percent);
}

std::optional<RecoveryReport> RecoveryReport::Decode(std::string_view text) {
  RecoveryReport report;
  std::istringstream in{std::string(text)};
  if (in >> report.id >> report.advances >> report.percent) return report;
  return std::nullopt;
}

}  // namespace sparsekv
