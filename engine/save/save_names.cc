#include "engine/save/save_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/hash.h"

namespace sparsekv {

std::string PartPrefix(uint64_t id, uint32_t server) {
  return fmt::format("part-{}-{}", Hex(id), server);
}
std::string AttachmentName(uint64_t id) { return fmt::format("attachment-{}.bin", Hex(id)); }
std::string MarkerName(uint64_t id) { return fmt::format("pending-{}.txt", Hex(id)); }
std::string ScratchManifestName(uint64_t id) { return fmt::format("manifest-{}.tmp", Hex(id)); }

uint64_t IdIn(std::string_view name) {
  const std::string_view digits = name.substr(std::min(name.find('-'), name.size() - 1) + 1, 16);
  uint64_t id = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), id, 16);
  return id;
}

bool WrittenBy(uint64_t id, std::string_view name) {
  const std::string prefix = fmt::format("part-{}-", Hex(id));
  const std::string_view suffix = ".safetensors";
  if (!name.starts_with(prefix))
    return name == AttachmentName(id) || name == ScratchManifestName(id);
  name.remove_prefix(prefix.size());
  return name.substr(std::min(name.find_first_not_of("0123456789-"), name.size())) == suffix;
}

std::string NumberedManifestName(uint64_t number) {
  return fmt::format("manifest-{}.json", Hex(number));
}

uint64_t ManifestNumberIn(std::string_view name) {
  return name == NumberedManifestName(IdIn(name)) ? IdIn(name) : 0;
}

}  // namespace sparsekv
