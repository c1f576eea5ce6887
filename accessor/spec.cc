// Checks that a spec is valid, and names the dtypes.
#include "sparsekv/spec.h"

#include <cmath>
#include <limits>

#include "accessor/dense.h"
#include "accessor/layout.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxDimensions = 32;
constexpr std::array<std::string_view, 4> kDTypeNames{"float32", "float16", "bfloat16", "int8"};

Status CheckField(std::string_view name, double value, Range range) {
  const auto refuse = [&](std::string_view wanted) {
    return InvalidArgument("{} must be {}, not {}", name, wanted, value);
  };
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) return refuse("finite");
  if (range != Range::kAny && value < 0) return refuse("zero or more");
  if (range == Range::kPositive && static_cast<float>(value) == 0) return refuse("above zero");
  if (range == Range::kBelowOne && value >= 1) return refuse("below one");
  if (range == Range::kUpToOne && value > 1) return refuse("one or less");
  return OkStatus();
}

Status CheckField(std::string_view name, const std::optional<Bounds>& bounds, Range range) {
  if (!bounds) return OkStatus();
  RETURN_IF_ERROR(CheckField(name, bounds->low, range));
  RETURN_IF_ERROR(CheckField(name, bounds->high, range));
  if (bounds->low <= bounds->high) return OkStatus();
  return InvalidArgument("{}: the low one ({}) is above the high one ({})", name, bounds->low,
                         bounds->high);
}

// Accepts any embed_optimizer, since Validate checks that field separately.
Status CheckField(std::string_view, const std::optional<Optimizer>&, Range) { return OkStatus(); }

template <typename T>
Status CheckSettings(const T& settings) {
  Status status;
  T::Fields(settings, [&](std::string_view name, const auto& value, Range range) {
    status.Update(CheckField(name, value, range));
  });
  return WithContext(status, T::kName);
}

template <typename... Choices>
Status CheckSettings(const std::variant<Choices...>& choice) {
  return std::visit([](const auto& settings) { return CheckSettings(settings); }, choice);
}

template <typename T>
Status CheckSettings(const std::optional<T>& settings) {
  return settings ? CheckSettings(*settings) : OkStatus();
}

Status CheckOptimizer(const Optimizer& optimizer, bool dense) {
  RETURN_IF_ERROR(CheckSettings(optimizer));
  const auto* sgd = std::get_if<SGD>(&optimizer);
  if (sgd != nullptr && sgd->nesterov && (sgd->momentum == 0 || sgd->dampening != 0))
    return InvalidArgument("sgd: nesterov needs momentum, and no dampening");
  if (RuleOf(optimizer, {1, dense}).suits != (dense ? Rule::Suits::kSparse : Rule::Suits::kDense))
    return OkStatus();
  return InvalidArgument("{} is for {} variables", NameOf(optimizer), dense ? "sparse" : "dense");
}

Status CheckDense(const VariableSpec& spec, const Shape& shape) {
  if (shape.size() > kMaxDimensions || ElementCount(shape) > kMaxDenseElements) {
    return InvalidArgument("a dense variable may have {} elements in {} dimensions at most",
                           kMaxDenseElements, kMaxDimensions);
  }
  if (spec.dim != DenseBlocks(shape).dim) {
    return InvalidArgument("a dense variable of this shape has dim {}, not {}",
                           DenseBlocks(shape).dim, spec.dim);
  }
  if (spec.dtype != DType::kFloat32 || spec.admission || spec.expiry || spec.accessor)
    return InvalidArgument("a dense variable has no dtype, admission, expiry or accessor");
  return OkStatus();
}

}  // namespace

std::string_view NameOf(DType dtype) { return kDTypeNames.at(static_cast<size_t>(dtype)); }

StatusOr<DType> DTypeFromName(std::string_view name) {
  const auto* found = std::ranges::find(kDTypeNames, name);
  if (found != kDTypeNames.end()) return static_cast<DType>(found - kDTypeNames.begin());
  return InvalidArgument("a dtype is float32, float16, bfloat16 or int8, not \"{}\"", name);
}

Status Validate(const VariableSpec& spec) {
  if (spec.dim < 1 || spec.dim > kMaxDim) {
    return InvalidArgument("dim must be from 1 to {}, not {}", kMaxDim, spec.dim);
  }
  if (spec.dtype > DType::kInt8) return InvalidArgument("unknown dtype");
  if (spec.dtype == DType::kInt8 &&
      (spec.optimizer != Optimizer(SGD{}) || spec.admission || spec.expiry || spec.accessor)) {
    return InvalidArgument(
        "int8 rows cannot be trained; train in another dtype, and export with weights_only and "
        "the dtype int8");
  }
  if (spec.accessor && spec.dim < 2)
    return InvalidArgument("click_through needs a dim of 2 or more: one weight, and its embedding");
  RETURN_IF_ERROR(CheckOptimizer(spec.optimizer, spec.shape.has_value()));
  if (spec.accessor) RETURN_IF_ERROR(CheckOptimizer(EmbedOptimizerOf(spec), /*dense=*/false));
  RETURN_IF_ERROR(CheckSettings(spec.initializer));
  RETURN_IF_ERROR(CheckSettings(spec.admission));
  RETURN_IF_ERROR(CheckSettings(spec.expiry));
  RETURN_IF_ERROR(CheckSettings(spec.accessor));
  const auto* uniform = std::get_if<Uniform>(&spec.initializer);
  if (uniform != nullptr && uniform->low > uniform->high) {
    return InvalidArgument("uniform: low ({}) is above high ({})", uniform->low, uniform->high);
  }
  return spec.shape ? CheckDense(spec, *spec.shape) : OkStatus();
}

}  // namespace sparsekv
