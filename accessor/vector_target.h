// The instruction set that the kernels use. The last bits of their results depend on it.
#pragma once

#include <string>
#include <string_view>

namespace sparsekv {

std::string VectorTarget();
// Makes this process use the named one, or returns false if the CPU lacks it. No kernel may be
// running.
bool UseVectorTarget(std::string_view name);

}  // namespace sparsekv
