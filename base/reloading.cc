#include "base/reloading.h"

#include <sys/stat.h>

namespace sparsekv {

std::string StampOfFiles(const std::vector<std::string>& paths) {
  std::string stamp;
  for (const std::string& path : paths) {
    struct stat file{};
    if (stat(path.c_str(), &file) != 0) continue;
    stamp += fmt::format("{} {} {}.{};", file.st_ino, file.st_size, file.st_ctim.tv_sec,
                         file.st_ctim.tv_nsec);
  }
  return stamp;
}

bool IsRegularFile(const std::string& path) {
  struct stat file{};
  return stat(path.c_str(), &file) == 0 && S_ISREG(file.st_mode);
}

}  // namespace sparsekv
