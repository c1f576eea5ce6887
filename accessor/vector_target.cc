#include "accessor/vector_target.h"

#include <hwy/targets.h>

namespace sparsekv {

// Highway lists the best first, and gives better targets lower bits.
std::string VectorTarget() { return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()); }

bool UseVectorTarget(std::string_view name) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (hwy::TargetName(target) != name) continue;
    hwy::DisableTargets(target - 1);
    return true;
  }
  return false;
}

}  // namespace sparsekv
