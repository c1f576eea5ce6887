#include "sparsekv/spec.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <limits>

#include "accessor/dense.h"
#include "accessor/rule.h"
#include "base/status.h"

namespace sparsekv {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxSpecBytes = 4096;
constexpr size_t kMaxDimensions = 32;

Status CheckRange(std::string_view owner, std::string_view name, double value, Range range) {
  const auto refuse = [&](std::string_view wanted) {
    return InvalidArgument("{}: {} must be {}, not {}", owner, name, wanted, value);
  };
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) return refuse("finite");
  if (range != Range::kAny && value < 0) return refuse("zero or more");
  if (range == Range::kPositive && static_cast<float>(value) == 0) return refuse("above zero");
  if (range == Range::kBelowOne && value >= 1) return refuse("below one");
  return OkStatus();
}

template <typename Choice>
Status CheckSettings(const Choice& choice) {
  Status status;
  std::visit(
      [&]<typename T>(const T& settings) {
        T::Fields(settings, [&](std::string_view name, double value, Range range) {
          status.Update(CheckRange(T::kName, name, value, range));
        });
      },
      choice);
  return status;
}

template <typename Choice>
Json SettingsToJson(const Choice& choice) {
  return std::visit(
      []<typename T>(const T& settings) {
        Json json{{"type", T::kName}};
        T::Fields(settings, [&](const char* name, double value, Range) { json[name] = value; });
        return json;
      },
      choice);
}

// Tries each alternative of Choice from kIndex on.
template <typename Choice, size_t kIndex = 0>
StatusOr<Choice> SettingsFromJson(Json json) {
  if constexpr (kIndex == std::variant_size_v<Choice>) {
    return InvalidArgument("unknown type {}", json.at("type").dump());
  } else {
    using T = std::variant_alternative_t<kIndex, Choice>;
    if (json.at("type").get<std::string>() != T::kName) {
      return SettingsFromJson<Choice, kIndex + 1>(std::move(json));
    }
    T settings;
    json.erase("type");
    T::Fields(settings, [&](const char* name, double& value, Range) {
      value = json.value(name, value);
      json.erase(name);
    });
    if (!json.empty()) return InvalidArgument("{} has no setting {}", T::kName, json.begin().key());
    return Choice(settings);
  }
}

StatusOr<uint64_t> WholeNumber(const Json& json, std::string_view name) {
  if (json.is_number_unsigned()) return json.get<uint64_t>();
  return InvalidArgument("{} must be a whole number, not {}", name, json.dump());
}

Status SetField(const std::string& name, const Json& value, VariableSpec& spec) {
  if (name == "dim") {
    ASSIGN_OR_RETURN(const uint64_t dim, WholeNumber(value, name));
    spec.dim = std::min<uint64_t>(dim, UINT32_MAX);
  } else if (name == "optimizer") {
    ASSIGN_OR_RETURN(spec.optimizer, SettingsFromJson<Optimizer>(value));
  } else if (name == "initializer") {
    ASSIGN_OR_RETURN(spec.initializer, SettingsFromJson<Initializer>(value));
  } else if (name == "seed") {
    ASSIGN_OR_RETURN(spec.seed, WholeNumber(value, name));
  } else if (name == "shape") {
    spec.shape.emplace();
    for (const Json& item : value) {
      ASSIGN_OR_RETURN(spec.shape->emplace_back(), WholeNumber(item, name));
    }
  } else {
    return InvalidArgument("a spec has no field {}", name);
  }
  return OkStatus();
}

Status CheckDense(const VariableSpec& spec, const Shape& shape) {
  if (shape.size() > kMaxDimensions || ElementCount(shape) > kMaxDenseElements) {
    return InvalidArgument("a dense variable may have {} elements in {} dimensions at most",
                           kMaxDenseElements, kMaxDimensions);
  }
  if (spec.dim != DenseBlockElements(ElementCount(shape))) {
    return InvalidArgument("a dense variable of this shape has dim {}, not {}",
                           DenseBlockElements(ElementCount(shape)), spec.dim);
  }
  if (std::holds_alternative<RowwiseAdagrad>(spec.optimizer)) {
    return InvalidArgument("rowwise_adagrad is for sparse variables; use adagrad");
  }
  return OkStatus();
}

}  // namespace

Status Validate(const VariableSpec& spec) {
  if (spec.dim < 1 || spec.dim > kMaxDim) {
    return InvalidArgument("dim must be from 1 to {}, not {}", kMaxDim, spec.dim);
  }
  RETURN_IF_ERROR(CheckSettings(spec.optimizer));
  RETURN_IF_ERROR(CheckSettings(spec.initializer));
  const auto* uniform = std::get_if<Uniform>(&spec.initializer);
  if (uniform != nullptr && uniform->low > uniform->high) {
    return InvalidArgument("uniform: low ({}) is above high ({})", uniform->low, uniform->high);
  }
  return spec.shape ? CheckDense(spec, *spec.shape) : OkStatus();
}

std::vector<Column> ColumnsOf(const VariableSpec& spec) {
  std::vector<Column> columns{{.name = std::string(kWeights), .width = spec.dim}};
  for (StateColumn& state : RuleOf(spec).state) {
    columns.push_back({.name = std::move(state.name), .width = state.width});
  }
  return columns;
}

std::string ToJson(const VariableSpec& spec) {
  Json json{{"dim", spec.dim},
            {"optimizer", SettingsToJson(spec.optimizer)},
            {"initializer", SettingsToJson(spec.initializer)},
            {"seed", spec.seed}};
  if (spec.shape) json["shape"] = *spec.shape;
  return json.dump();
}

StatusOr<VariableSpec> SpecFromJson(std::string_view json) {
  if (json.size() > kMaxSpecBytes) {
    return InvalidArgument("a spec may have {} bytes at most", kMaxSpecBytes);
  }
  VariableSpec spec;
  try {
    const Json parsed = Json::parse(json);
    for (const auto& field : parsed.items()) {
      RETURN_IF_ERROR(SetField(field.key(), field.value(), spec));
    }
  } catch (const Json::exception& error) {
    return InvalidArgument("bad spec: {}", error.what());
  }
  RETURN_IF_ERROR(Validate(spec));
  return spec;
}

}  // namespace sparsekv
