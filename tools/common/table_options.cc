#include "tools/common/table_options.h"

#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "base/json.h"

namespace sparsekv {
namespace {

// Replaces `settings` with NAME[,SETTING=VALUE...] as a spec's JSON has it, unless `text` is empty.
Status ParseSettings(const std::string& text, Json& settings) {
  if (text.empty()) return OkStatus();
  if (!IsUtf8(text)) return InvalidArgument("settings must be UTF-8 text");
  const std::vector<std::string> words = absl::StrSplit(text, ',');
  settings = {{"type", words[0]}};
  for (const std::string& word : std::span(words).subspan(1)) {
    const size_t equals = word.find('=');
    const Json value = Json::parse(word.substr(equals + 1), nullptr, /*allow_exceptions=*/false);
    if (equals == std::string::npos || !(value.is_number() || value.is_boolean()))
      return InvalidArgument("{}: \"{}\" is not SETTING=VALUE with a number, true or false",
                             words[0], word);
    settings[word.substr(0, equals)] = value;
  }
  return OkStatus();
}

}  // namespace

StatusOr<VariableSpec> TableOptions::ApplyTo(const VariableSpec& base) const {
  Json spec = Json::parse(ToJson(base));
  RETURN_IF_ERROR(ParseSettings(optimizer, spec["optimizer"]));
  if (lr) spec["optimizer"]["lr"] = *lr;
  if (weight_decay) spec["optimizer"]["weight_decay"] = *weight_decay;
  if (weight_bounds) spec["optimizer"]["weight_bounds"] = *weight_bounds;
  if (dtype) spec["dtype"] = NameOf(*dtype);
  if (min_count) spec["admission"] = {{"type", MinCount::kName}, {"n", *min_count}};
  if (admit_probability)
    spec["admission"] = {{"type", Probability::kName}, {"p", *admit_probability}};
  if (expire_after) spec["expiry"] = {{"type", Idle::kName}, {"periods", *expire_after}};
  RETURN_IF_ERROR(ParseSettings(accessor, spec["accessor"]));
  if (!embed_optimizer.empty()) {
    if (spec["accessor"].is_null()) return InvalidArgument("--embed-optimizer needs --accessor");
    RETURN_IF_ERROR(ParseSettings(embed_optimizer, spec["accessor"]["embed_optimizer"]));
  }
  return SpecFromJson(spec.dump());
}

}  // namespace sparsekv
