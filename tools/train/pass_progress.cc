#include "tools/train/pass_progress.h"

#include <algorithm>

#include "base/sizes.h"

namespace sparsekv {
namespace {

constexpr uint64_t kExamplesPerLook = 256;
// A log gets a line for each tenth of a long pass, and at least one in each kLongestSilence.
constexpr uint64_t kFewestExamplesPerLine = 250'000;
constexpr std::chrono::seconds kLongestSilence{30};

}  // namespace

PassProgress::PassProgress(const std::string& label, uint64_t total)
    : bar_(label, "examples", total), label_(label), total_(std::max<uint64_t>(total, 1)) {}

void PassProgress::Show(uint64_t done, uint64_t examples) {
  next_look_ = examples + kExamplesPerLook;
  if (bar_.visible()) return bar_.Update(done, examples);
  const uint64_t percent = std::min<uint64_t>(100, 100 * done / total_);
  const bool advanced =
      percent >= logged_percent_ + 10 && examples >= logged_examples_ + kFewestExamplesPerLine;
  if (!advanced && Clock::now() - logged_ < kLongestSilence) return;
  fmt::print(stderr, "{}: {}%, {} examples\n", label_, percent, FormatCount(examples));
  logged_percent_ = percent;
  logged_examples_ = examples;
  logged_ = Clock::now();
}

}  // namespace sparsekv
