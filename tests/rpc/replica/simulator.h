// Runs the real Membership of a few servers through one seeded history of faults. The logs, etcd,
// the network and the clocks are simulated. It checks the promises after every event.
#pragma once

#include "rpc/replica/membership.h"

namespace sparsekv {

struct History {
  std::string violation;  // Empty if every promise was kept.
  uint64_t acknowledged = 0;
  uint64_t terms = 0;
  // After the faults ended, the share had all its copies again and took writes. That is impossible
  // if the disks of its copies in sync were wiped.
  bool healed = false;
  bool could_heal = false;
};

History Simulate(uint64_t seed, Membership::Rules rules);

}  // namespace sparsekv
