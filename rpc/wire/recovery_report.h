// The progress of a server that is still opening its store. The server refuses every call
// meanwhile, and attaches this report as a gRPC trailer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sparsekv {

inline constexpr const char* kRecoveryTrailer = "sparsekv-recovery";

struct RecoveryReport {
  // The fields in order, in decimal, with a space between them. Later versions may add more.
  std::string Encode() const;
  static std::optional<RecoveryReport> Decode(std::string_view text);

  uint64_t id = 0;        // Random, and new each time that the server starts.
  uint64_t advances = 0;  // Rises whenever any work is done.
  uint32_t percent = 0;   // For display only. It may stand still while `advances` rises.
};

}  // namespace sparsekv
