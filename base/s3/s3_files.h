// Lets the code that writes and reads a save's files do so in S3.
#pragma once

#include "base/files.h"
#include "base/s3/s3_client.h"

namespace sparsekv {

// Paths are s3:// URLs. A new file stays in memory until Sync, which uploads it whole. Use only the
// calls that create, read, find and remove single files, and SyncDirectory, which does nothing.
Files FilesInS3(std::shared_ptr<S3Client> client);

}  // namespace sparsekv
