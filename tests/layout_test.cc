#include <algorithm>
#include <sstream>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// Each folder may include only itself and those before it.
constexpr std::array<std::string_view, 8> kLayers{"base",    "accessor", "table", "engine",
                                                  "formats", "rpc",      "tools", "python"};

// Pairs of a source file in `folder` and something that it includes.
std::vector<std::pair<Path, std::string>> Includes(std::string_view folder) {
  std::vector<std::pair<Path, std::string>> includes;
  for (const auto& entry :
       std::filesystem::directory_iterator(Path(SPARSEKV_SOURCE_DIR) / folder)) {
    std::istringstream lines(entry.is_regular_file() ? ReadFile(entry) : "");
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("#include "))
        includes.emplace_back(entry, line.substr(std::string_view("#include <").size()));
    }
  }
  EXPECT_FALSE(includes.empty()) << folder;
  return includes;
}

TEST(Layout, FoldersIncludeOnlyThoseBelowThem) {
  for (const auto* layer = kLayers.begin(); layer != kLayers.end(); ++layer) {
    for (const auto& [file, included] : Includes(*layer)) {
      const std::string folder = included.substr(0, included.find('/'));
      EXPECT_EQ(std::find(layer + 1, kLayers.end(), folder), kLayers.end())
          << file << " includes " << included;
      EXPECT_FALSE(*layer == "table" && folder == "accessor") << file;
      EXPECT_TRUE(*layer == "rpc" || (folder != "grpcpp" && !included.starts_with("sparsekv/v1")))
          << file;
      EXPECT_FALSE(folder == "rocksdb" && file.extension() == ".h") << file;
    }
  }
}

TEST(Layout, PublicHeadersStandAlone) {
  for (const auto& [file, included] : Includes("include/sparsekv")) {
    EXPECT_TRUE(included.find('/') == std::string::npos || included.starts_with("sparsekv/") ||
                included.starts_with("absl/"))
        << file << " includes " << included;
  }
}

}  // namespace
}  // namespace sparsekv
