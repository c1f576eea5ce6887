// Whether a server can serve yet, and what it tells its clients until then.
#pragma once

#include <atomic>

#include "base/hash.h"
#include "engine/state/recovery_progress.h"
#include "rpc/wire/recovery_report.h"

namespace sparsekv {

class Handlers;

// Thread-safe.
class Readiness {
 public:
  void Note(RecoveryProgress progress) {
    advances_ = progress.advances;
    percent_ = static_cast<uint32_t>(100 * progress.share_done);
  }
  RecoveryReport report() const { return {id_, advances_, percent_}; }

  // `handlers` must outlive the server's calls.
  void SetReady(Handlers& handlers) { handlers_ = &handlers; }
  // Null until the store is open.
  Handlers* handlers() const { return handlers_; }

 private:
  const uint64_t id_ = RandomId();
  std::atomic<uint64_t> advances_ = 0;
  std::atomic<uint32_t> percent_ = 0;
  std::atomic<Handlers*> handlers_ = nullptr;
};

}  // namespace sparsekv
