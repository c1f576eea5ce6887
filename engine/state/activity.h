// A line in a server's log about something that a client asked for.
#pragma once

#include <chrono>
#include <string>

#include "base/status.h"

namespace sparsekv {

// Puts text that a client sent in quotes, so that it cannot pass for a line of the log.
std::string Quoted(std::string_view text);

// Not thread-safe. The clock starts when it is made.
class Activity {
 public:
  Activity() = default;
  // If `who` is empty, the caller is in this process, and nothing is logged.
  Activity(std::string what, std::string who) : what_(std::move(what)), who_(std::move(who)) {}

  // For work whose outcome the server does not learn here.
  void LogStart() const;
  void LogOutcome(const Status& outcome) const;

 private:
  std::string what_;
  std::string who_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace sparsekv
