// Finds the manifest that counts in a save's folder in S3. That is the one with the highest number,
// or manifest.json if the save was copied there from a disk. See docs/formats/save.md.
#pragma once

#include "engine/save/save_directory.h"

namespace sparsekv {

struct LatestInS3 {
  uint64_t number = 0;
  std::optional<Manifest> manifest;  // Nothing if there is no save, or it was deleted.
};

StatusOr<LatestInS3> ReadLatestInS3(const SaveDirectory& directory);
// See SaveDirectory::Fingerprint.
StatusOr<std::string> FingerprintInS3(const SaveDirectory& directory);

}  // namespace sparsekv
