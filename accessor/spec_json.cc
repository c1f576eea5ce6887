// Converts specs to and from JSON. Optional fields that are not set are left out.
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxSpecBytes = 4096;

template <typename T>
concept Settings = requires { T::kName; };

// Has one overload for each type that a field may have. They are in a class so that they can call
// each other without forward declarations.
struct Encoder {
  template <typename T>
  static void Put(Json& object, const char* name, const T& value) {
    object[name] = value;
  }
  static void Put(Json& object, const char* name, Bounds bounds) {
    object[name] = {bounds.low, bounds.high};
  }
  template <typename T>
  static void Put(Json& object, const char* name, const std::optional<T>& value) {
    if (value) Put(object, name, *value);
  }
  template <typename... Choices>
  static void Put(Json& object, const char* name, const std::variant<Choices...>& choice) {
    std::visit([&](const auto& settings) { Put(object, name, settings); }, choice);
  }
  template <Settings T>
  static void Put(Json& object, const char* name, const T& settings) {
    Json& json = object[name] = {{"type", T::kName}};
    T::Fields(settings,
              [&](const char* field, const auto& value, Range) { Put(json, field, value); });
  }
};

// The reverse of Encoder. Each overload may also throw the JSON library's error for a wrong type.
struct Decoder {
  template <typename T>
  static Status Get(const Json& json, std::string_view /*name*/, T& value) {
    value = json.get<T>();
    return OkStatus();
  }
  static Status Get(const Json& json, std::string_view name, uint64_t& value) {
    if (!json.is_number_unsigned())
      return InvalidArgument("{} must be a whole number, not {}", name, json.dump());
    value = json.get<uint64_t>();
    return OkStatus();
  }
  static Status Get(const Json& json, std::string_view name, Bounds& bounds) {
    if (!json.is_array() || json.size() != 2)
      return InvalidArgument("{} must be two numbers, not {}", name, json.dump());
    bounds = {json[0].get<double>(), json[1].get<double>()};
    return OkStatus();
  }
  static Status Get(const Json& json, std::string_view name, Shape& shape) {
    for (const Json& item : json) RETURN_IF_ERROR(Get(item, name, shape.emplace_back()));
    return OkStatus();
  }
  template <typename T>
  static Status Get(const Json& json, std::string_view name, std::optional<T>& value) {
    return json.is_null() ? OkStatus() : Get(json, name, value.emplace());
  }
  template <typename... Choices>
  static Status Get(const Json& json, std::string_view name, std::variant<Choices...>& choice) {
    const std::string type = json.at("type");
    std::string known;
    Status status;
    const auto attempt = [&]<typename T>(std::type_identity<T>) {
      known += fmt::format("{}{}", known.empty() ? "" : ", ", T::kName);
      if (type == T::kName) status = Get(json, name, choice.template emplace<T>());
      return type == T::kName;
    };
    if ((attempt(std::type_identity<Choices>()) || ...)) return status;
    return InvalidArgument("{}: unknown type \"{}\"; there are: {}", name, type, known);
  }
  template <Settings T>
  static Status Get(const Json& given, std::string_view name, T& settings) {
    Json json = given;
    if (json.at("type").get<std::string>() != T::kName)
      return InvalidArgument("{}: unknown type {}", name, json["type"].dump());
    json.erase("type");
    Status status;
    T::Fields(settings, [&](const char* field, auto& value, Range) {
      if (json.contains(field)) status.Update(Get(json[field], field, value));
      json.erase(field);
    });
    if (!json.empty()) return InvalidArgument("{} has no setting {}", T::kName, json.begin().key());
    return status;
  }
};

Status SetField(const std::string& name, const Json& value, VariableSpec& spec) {
  if (name == "optimizer") return Decoder::Get(value, name, spec.optimizer);
  if (name == "initializer") return Decoder::Get(value, name, spec.initializer);
  if (name == "seed") return Decoder::Get(value, name, spec.seed);
  if (name == "shape") return Decoder::Get(value, name, spec.shape);
  if (name == "admission") return Decoder::Get(value, name, spec.admission);
  if (name == "expiry") return Decoder::Get(value, name, spec.expiry);
  if (name == "accessor") return Decoder::Get(value, name, spec.accessor);
  if (name == "dtype") {
    ASSIGN_OR_RETURN(spec.dtype, DTypeFromName(value.get<std::string>()));
  } else if (name == "dim") {
    uint64_t dim = 0;
    RETURN_IF_ERROR(Decoder::Get(value, name, dim));
    spec.dim = std::min<uint64_t>(dim, UINT32_MAX);
  } else {
    return InvalidArgument("a spec has no field {}", name);
  }
  return OkStatus();
}

}  // namespace

std::string ToJson(const VariableSpec& spec) {
  Json json{{"dim", spec.dim}};
  Encoder::Put(json, "optimizer", spec.optimizer);
  Encoder::Put(json, "initializer", spec.initializer);
  Encoder::Put(json, "seed", spec.seed);
  Encoder::Put(json, "shape", spec.shape);
  if (spec.dtype != DType::kFloat32) json["dtype"] = NameOf(spec.dtype);
  Encoder::Put(json, "admission", spec.admission);
  Encoder::Put(json, "expiry", spec.expiry);
  Encoder::Put(json, "accessor", spec.accessor);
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
