// libFuzzer's entry points. SPARSEKV_FUZZ names the target, and the last argument is the corpus.
#include "tests/fuzz/targets.h"

namespace {

const sparsekv::FuzzTarget* target = nullptr;

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer's signature.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const char* name = std::getenv("SPARSEKV_FUZZ");
  target = &sparsekv::FuzzTargets().at(name != nullptr ? name : "text");
  const sparsekv::Path corpus = (*argv)[*argc - 1];
  for (int number = 0; const std::string& seed : target->seeds()) {
    if (is_directory(corpus))
      sparsekv::Files()
          .WriteAll(corpus / fmt::format("seed-{}", ++number), sparsekv::AsBytes(seed))
          .IgnoreError();
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  target->run({data, size}).IgnoreError();
  return 0;
}
