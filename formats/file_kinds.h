// Chooses the format of a table file, and opens its reader or writer. To add a format:
//  1. Implement TableReader, and perhaps TableWriter, in formats/tables/. Declare the functions
//     that make them in formats/tables/table_file.h, and add a value to FileKind there.
//  2. In file_kinds.cc, give the format a name in FileKinds, and a case in OpenTable and
//     OpenWriter. To have it detected, add its first bytes to KindOfContent and its extension to
//     KindOfName.
#pragma once

#include <map>

#include "formats/tables/table_file.h"

namespace sparsekv {

// Every format, by the name that --format takes.
const std::map<std::string, FileKind>& FileKinds();

// If `options.kind` is kDetect, the file's content decides the format.
ReaderOr OpenReader(const std::string& path, const FileOptions& options);
// If `options.kind` is kDetect, the extension of `path` decides the format.
WriterOr OpenWriter(const std::string& path, const VariableSpec& spec, const FileOptions& options);

}  // namespace sparsekv
