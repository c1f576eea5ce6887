// The names of the files in a save's directory. See docs/formats/save.md.
#pragma once

#include <string>

namespace sparsekv {

std::string PartPrefix(uint64_t id, uint32_t server);
std::string AttachmentName(uint64_t id);
// The file that shows that the save `id` is in progress.
std::string MarkerName(uint64_t id);
std::string ScratchManifestName(uint64_t id);

// The id in a name like "word-ID...", or 0.
uint64_t IdIn(std::string_view name);
inline bool IsMarker(std::string_view name) { return name == MarkerName(IdIn(name)); }
// Whether `name` is a part, attachment or temporary manifest of the save `id`.
bool WrittenBy(uint64_t id, std::string_view name);

// In S3, each commit adds a manifest with the next number.
std::string NumberedManifestName(uint64_t number);
// Returns 0 for any other name.
uint64_t ManifestNumberIn(std::string_view name);

}  // namespace sparsekv
