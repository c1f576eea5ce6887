// Sends a save that only the client can read to the servers, for a load. It takes one phase for the
// manifest, and one for each file. This file has both sides.
#pragma once

#include "engine/job/job_session.h"
#include "engine/save/save_directory.h"

namespace sparsekv {

// With a `source`, sends only that variable. A server gets an empty file for a part with none of
// its rows.
Status SendSave(JobSession& session, const std::string& path, std::string_view source);
// Writes the files into the directory `path`.
StatusOr<SaveDirectory> ReceiveSave(Job& job, const Path& path);

}  // namespace sparsekv
