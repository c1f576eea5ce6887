// Checks the rules of the source tree: which folder may include which, and which mutexes are used.
#include <algorithm>
#include <set>
#include <sstream>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// Each folder may include only itself and those before it. docs/architecture.md has the same list.
constexpr auto kLayers = std::to_array<std::string_view>(
    {"base",           "base/s3",         "accessor",       "table",
     "engine/request", "engine/variable", "engine/log",     "engine/save",
     "engine/state",   "engine/copy",     "engine/job",     "engine",
     "formats/text",   "formats/tables",  "formats/paddle", "formats/examples",
     "formats",        "rpc/wire",        "rpc/group",      "rpc/client",
     "rpc/replica",    "rpc/server",      "rpc/trainer",    "tools/common",
     "tools/offline",  "tools/serve",     "tools/train",    "tools/bench",
     "tools",          "python"});

// The index in kLayers of the file's folder. It is kLayers.size() for any other folder, such as a
// library's.
size_t LayerOf(const Path& file) {
  return std::ranges::find(kLayers, file.parent_path().native()) - kLayers.begin();
}

// Calls `visit` with each line of each C++ file below `folder`, and the file's path in the project.
void ForEachLine(std::string_view folder,
                 absl::FunctionRef<void(const Path&, const std::string&)> visit) {
  const Path root = SPARSEKV_SOURCE_DIR;
  size_t files = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root / folder)) {
    const Path& file = entry.path();
    if (file.extension() != ".h" && file.extension() != ".cc") continue;
    ++files;
    std::istringstream lines(ReadFile(file));
    for (std::string line; std::getline(lines, line);) visit(file.lexically_relative(root), line);
  }
  EXPECT_NE(files, 0) << folder;
}

// Every #include below `folder`, as a pair of the including file and the included path.
std::vector<std::pair<Path, std::string>> Includes(std::string_view folder) {
  std::vector<std::pair<Path, std::string>> includes;
  ForEachLine(folder, [&](const Path& file, const std::string& line) {
    constexpr size_t kStart = std::string_view("#include <").size();
    if (line.starts_with("#include "))
      includes.emplace_back(file, line.substr(kStart, line.find_first_of("\">", kStart) - kStart));
  });
  return includes;
}

constexpr auto kTopFolders = std::to_array<std::string_view>(
    {"base", "accessor", "table", "engine", "formats", "rpc", "tools", "python"});

TEST(Layout, FoldersIncludeOnlyEarlierOnes) {
  for (const std::string_view top : kTopFolders) {
    for (const auto& [file, included] : Includes(top)) {
      ASSERT_NE(LayerOf(file), kLayers.size()) << "add the folder of " << file << " to kLayers";
      EXPECT_TRUE(LayerOf(included) <= LayerOf(file) || LayerOf(included) == kLayers.size())
          << file << " includes " << included;
      EXPECT_FALSE(top == "table" && included.starts_with("accessor/")) << file;
      EXPECT_TRUE(top == "rpc" ||
                  (!included.starts_with("grpcpp/") && !included.starts_with("sparsekv/v1")))
          << file;
      EXPECT_FALSE(included.starts_with("rocksdb/") && file.extension() == ".h") << file;
    }
  }
}

// Clang cannot check the fields that a standard mutex guards.
TEST(Layout, MutexesAreTheAnnotatedOnes) {
  // These wrap a standard mutex.
  const std::set<Path> wrappers{"base/mutex.h", "base/call_gate.h", "table/turnstile.h"};
  for (const std::string_view top : kTopFolders) {
    ForEachLine(top, [&](const Path& file, const std::string& line) {
      for (const char* type : {"std::mutex ", "std::shared_mutex "}) {
        EXPECT_TRUE(wrappers.contains(file) || line.find(type) == std::string::npos)
            << file << " should use base/mutex.h: " << line;
      }
    });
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
