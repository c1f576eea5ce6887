#include "tools/train/prediction_file.h"

#include <cmath>

#include "base/hash.h"
#include "formats/text/fields.h"

namespace sparsekv {
namespace {

// Quotes an id for CSV, unless it is an integer. Text that a spreadsheet would run as a formula
// also gets a leading apostrophe.
std::string AsField(std::string_view id) {
  if (ParseId(id) && id.find(',') == std::string_view::npos) return std::string(id);
  std::string field;
  AppendQuoted(fmt::format("{}{}", id.find_first_of("=+-@\t\r") == 0 ? "'" : "", id), field);
  return field;
}

}  // namespace

bool PredictionFile::Samples(const Example& example) const {
  return HashBytes(AsBytes(example.id)) % interval_ == 0;
}

Status PredictionFile::Add(const Example& example, float logit, bool held_out) {
  text_ += fmt::format("{},{:d},{},{:d}\n", AsField(example.id), example.positive,
                       1 / (1 + std::exp(-logit)), held_out);
  return text_.size() < 64 * kKiB ? OkStatus() : output_->Write(std::exchange(text_, {}));
}

Status PredictionFile::Finish() {
  RETURN_IF_ERROR(output_->Write(text_));
  return output_->Finish();
}

}  // namespace sparsekv
