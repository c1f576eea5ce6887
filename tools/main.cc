// The entry point of the `sparsekv` command.
#include <cstdio>
#include <exception>

#include "tools/command_line.h"

// jemalloc reads this at start-up. With few arenas, and freed pages returned to the system quickly,
// the resident size stays close to the memory in use.
extern "C" {
[[gnu::visibility("default")]] const char* malloc_conf =
    "narenas:4,dirty_decay_ms:200,background_thread:true";
}

int main(int argc, char** argv) {
  try {
    return sparsekv::RunCommandLine(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sparsekv: %s\n", error.what());
    return 1;
  }
}
