#include "engine/save/manifest.h"

#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "engine/request/requests.h"
#include "table/snapshot.h"

namespace sparsekv {
namespace {

constexpr FileFormat kSaveFormat{"sparsekv-save", 2};
constexpr std::array<std::pair<RowKind, std::string_view>, 4> kRowKindNames{
    {{RowKind::kFull, "full"},
     {RowKind::kAbsent, "erased"},
     {RowKind::kShort, "short"},
     {RowKind::kWaiting, "waiting"}}};

void Require(const Status& status) {
  if (!status.ok()) throw std::invalid_argument(std::string(MessageOf(status)));
}

Json Encode(const Part& part) {
  Json json = Encode(part.file);
  json["rows"] = part.rows;
  json["partitions"] = {part.partitions.begin, part.partitions.end};
  for (const auto& [row_kind, name] : kRowKindNames) {
    if (row_kind == part.row_kind) json["form"] = name;
  }
  return json;
}

RowKind DecodeRowKind(const std::string& given, const VariableSpec& spec) {
  for (const auto& [row_kind, name] : kRowKindNames) {
    const bool possible = (row_kind != RowKind::kShort || spec.accessor) &&
                          (row_kind != RowKind::kWaiting || MinCountOf(spec) != nullptr);
    if (name == given && possible) return row_kind;
  }
  throw std::invalid_argument(fmt::format("the variable cannot have rows of the form {}", given));
}

Part DecodePart(const Json& json, const VariableSpec& spec) {
  const Json& range = json.at("partitions");
  const Part part{DecodeFile(json),
                  json.at("rows"),
                  {range.at(0), range.at(1)},
                  DecodeRowKind(json.at("form"), spec)};
  if (part.partitions.begin >= part.partitions.end || part.partitions.end > kPartitions) {
    throw std::invalid_argument(part.file.name + " has a bad range of partitions");
  }
  return part;
}

}  // namespace

std::vector<StoredFile> Manifest::Contents() const {
  std::vector<StoredFile> files;
  for (const auto& [name, variable] : variables) {
    for (const Layer& layer : variable.layers) {
      for (const Part& part : layer.parts) files.push_back(part.file);
    }
  }
  if (attachment) files.push_back(*attachment);
  return files;
}

uint64_t Manifest::Id() const { return HashBytes(AsBytes(SealManifest(*this))) | 1; }

Status SavedVariable::CheckCount(KeyCount found) const {
  if (!rows_exact) return OkStatus();
  return WithContext(CheckRowCount(found, keys()), "its parts are incomplete");
}

KeyCount Layer::keys() const {
  KeyCount count;
  for (const Part& part : parts) count.Add(part.row_kind, static_cast<int64_t>(part.rows));
  return count;
}

Json EncodeSpec(const VariableSpec& spec) { return Json::parse(ToJson(spec)); }

VariableSpec DecodeSpec(const Json& json) {
  StatusOr<VariableSpec> spec = SpecFromJson(json.dump());
  Require(spec.status());
  return *std::move(spec);
}

Counters Latest(Counters a, Counters b) {
  return {std::max(a.steps, b.steps), std::max(a.writes, b.writes), std::max(a.clock, b.clock),
          std::max(a.clock_origin, b.clock_origin), a.clock_is_set || b.clock_is_set};
}

Json Encode(Counters counters) {
  return {{"steps", counters.steps},
          {"writes", counters.writes},
          {"clock", counters.clock},
          {"clock_origin", counters.clock_origin},
          {"clock_is_set", counters.clock_is_set}};
}

Counters DecodeCounters(const Json& json) {
  Counters counters{json.at("steps"), json.at("writes"), json.at("clock")};
  // Format version 1 has neither field. Its clock may only have counted shrinks without `now`, so
  // treat it as not set. Then the next `now` does not expire rows unexpectedly.
  counters.clock_origin = json.value("clock_origin", int64_t{0});
  counters.clock_is_set = json.value("clock_is_set", false);
  if (counters.clock < 0 || counters.clock_origin < 0 ||
      counters.clock > kMaxClock - counters.clock_origin)
    throw std::invalid_argument("a clock is out of range");
  return counters;
}

Json Encode(const StoredFile& file) {
  return {{"file", file.name}, {"bytes", file.bytes}, {"xxh3", Hex(file.checksum)}};
}

StoredFile DecodeFile(const Json& json) {
  StoredFile file{json.at("file"), json.at("bytes"), FromHex(json.at("xxh3"))};
  if (file.name.empty() || file.name[0] == '.' ||
      file.name.find_first_of(std::string("/\0", 2)) != std::string::npos) {
    throw std::invalid_argument(fmt::format("\"{}\" is not a plain file name", file.name));
  }
  return file;
}

Json Encode(const SavedVariable& variable) {
  Json layers = Json::array();
  for (const Layer& layer : variable.layers) {
    Json parts = Json::array();
    for (const Part& part : layer.parts) parts.push_back(Encode(part));
    layers.push_back({{"id", Hex(layer.id)}, {"parts", std::move(parts)}});
  }
  Json json = Encode(variable.counters);
  json.update({{"spec", EncodeSpec(variable.spec)},
               {"stored_seed", Hex(variable.stored_seed)},
               {"rows", variable.rows},
               {"waiting_keys", variable.waiting_keys},
               {"rows_exact", variable.rows_exact},
               {"layers", std::move(layers)}});
  return json;
}

SavedVariable DecodeVariable(const Json& json) {
  SavedVariable variable{DecodeSpec(json.at("spec")), FromHex(json.at("stored_seed")),
                         DecodeCounters(json),        json.at("rows"),
                         json.at("waiting_keys"),     json.at("rows_exact")};
  for (const Json& layer : json.at("layers")) {
    variable.layers.push_back({.id = FromHex(layer.at("id"))});
    for (const Json& part : layer.at("parts"))
      variable.layers.back().parts.push_back(DecodePart(part, variable.spec));
  }
  if (variable.layers.empty()) throw std::invalid_argument("a variable has no layers");
  return variable;
}

Json Encode(const SavedVariables& variables) {
  Json json = Json::object();
  for (const auto& [name, variable] : variables) json[name] = Encode(variable);
  return json;
}

SavedVariables DecodeVariables(const Json& json) {
  SavedVariables variables;
  for (const auto& entry : json.items()) {
    Require(CheckName(entry.key()));
    variables[entry.key()] = DecodeVariable(entry.value());
  }
  return variables;
}

std::string SealManifest(const Manifest& manifest) {
  Json json{{"variables", Encode(manifest.variables)}};
  if (manifest.attachment) json["attachment"] = Encode(*manifest.attachment);
  if (manifest.number != 0) json["number"] = manifest.number;
  return Seal(kSaveFormat, std::move(json));
}

StatusOr<Manifest> ReadManifest(const Files& files, const Path& path) {
  Manifest manifest;
  RETURN_IF_ERROR(ReadSealed(files, path, kSaveFormat, [&](const Json& json) {
    manifest.variables = DecodeVariables(json.at("variables"));
    if (json.contains("attachment")) manifest.attachment = DecodeFile(json["attachment"]);
    manifest.number = json.value("number", uint64_t{0});
    return OkStatus();
  }));
  return manifest;
}

StatusOr<std::unique_ptr<InputFile>> OpenStored(const Files& files, const Path& path,
                                                const StoredFile& expected) {
  StatusOr<std::unique_ptr<InputFile>> file = files.Open(path);
  if (!file.ok() && !files.Exists(path).value_or(true))
    return DataLoss("{} is missing", path.native());
  if (!file.ok() || (*file)->size() == expected.bytes) return file;
  return DataLoss("{} is damaged: it has {} bytes, not {}", path.native(), (*file)->size(),
                  expected.bytes);
}

Status CheckSize(const Files& files, const Path& path, const StoredFile& expected) {
  return OpenStored(files, path, expected).status();
}

Status CheckChecksum(const Path& path, const StoredFile& expected, uint64_t checksum) {
  if (checksum == expected.checksum) return OkStatus();
  return DataLoss("{} is damaged: its checksum does not match", path.native());
}

Status CheckContents(const Files& files, const Path& path, const StoredFile& expected) {
  RETURN_IF_ERROR(CheckSize(files, path, expected));
  ASSIGN_OR_RETURN(const uint64_t checksum, files.ChecksumOf(path));
  return CheckChecksum(path, expected, checksum);
}

}  // namespace sparsekv
