// The parts that a load reads, kept in the data directory so that replay can repeat the load.
#pragma once

#include "engine/manifest.h"

namespace sparsekv {

inline constexpr std::string_view kLoadPrefix = "load-";

// Used by one thread at a time. The destructor removes the directory unless it was released.
class KeptParts {
 public:
  KeptParts(Files files, const Path& root);
  KeptParts(const KeptParts&) = delete;
  KeptParts& operator=(const KeptParts&) = delete;
  ~KeptParts();

  Status Add(const Path& source, const StoredFile& file);
  // Makes what was added durable.
  Status Finish();
  void Release() { released_ = true; }

  std::string name() const { return directory_.filename(); }

 private:
  const Files files_;
  const Path directory_;
  bool created_ = false;
  bool released_ = false;
};

}  // namespace sparsekv
