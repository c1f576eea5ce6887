// A folder in the data directory with what it takes to build a change again after a crash: copies
// of the parts that a load reads, and the record of a change that is prepared. Hard links to the
// parts would not do: someone might overwrite the save's files in place.
#pragma once

#include <functional>

#include "base/files.h"

namespace sparsekv {

inline constexpr std::string_view kLoadPrefix = "load-";

// Not thread-safe. The destructor removes the folder, unless Release was called.
class ReplayParts {
 public:
  // A primary passes these on to its backups.
  struct Listener {
    std::function<Status(const std::string& folder, const std::string& file)> added;
    std::function<void(const std::string& folder)> removed;
  };

  ReplayParts(Files files, const Path& root, Listener listener);
  ReplayParts(const ReplayParts&) = delete;
  ReplayParts& operator=(const ReplayParts&) = delete;
  ~ReplayParts();

  Status Add(const std::string& name, Bytes contents);
  // Makes what was added durable.
  Status Finish();
  void Release() { released_ = true; }

  std::string name() const { return directory_.filename(); }
  size_t files() const { return added_.size(); }

 private:
  const Files files_;
  const Path directory_;
  const Listener listener_;
  std::vector<Path> added_;
  bool released_ = false;
};

}  // namespace sparsekv
