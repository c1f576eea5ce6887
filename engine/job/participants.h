// The servers as a Coordinator sees them: over gRPC, or as the one store in this process.
#pragma once

#include "engine/job/jobs.h"
#include "engine/job/standing.h"

namespace sparsekv {

// Thread-safe.
class Participants {
 public:
  virtual ~Participants() = default;

  virtual size_t count() const = 0;
  // For error messages.
  virtual std::string name(size_t server) const = 0;
  // How long to keep repeating a call that servers answer with Stale.
  virtual std::chrono::milliseconds timeout() const = 0;
  // How long a server waits for a silent client before it ends that client's job.
  virtual std::chrono::milliseconds lease() const = 0;
  // Whether a resize has given the keys to other servers. Every call then returns Stale for good.
  virtual bool resized() const { return false; }

  // Asks every server for its standing. `evidence` has one entry for each.
  virtual StatusOr<std::vector<Standing>> Greet(std::span<const Evidence> evidence) = 0;
  // Sends the requests in parallel, at most one to each server. The replies are in their order.
  virtual StatusOr<std::vector<PhaseReply>> RunPhase(const View& view,
                                                     std::vector<PhaseRequest> requests) = 0;
};

}  // namespace sparsekv
