// Writes the CSV file of `train --dump-fields`: each example's id, label and prediction. With
// --dump-interval N, it keeps one id in N.
#pragma once

#include "formats/examples/examples.h"
#include "formats/text/output.h"

namespace sparsekv {

class PredictionFile {
 public:
  PredictionFile(std::unique_ptr<Output> output, uint64_t interval)
      : output_(std::move(output)), interval_(interval) {}

  // Whether the example belongs in the file. One id in `interval` does, the same ones in every run.
  bool Samples(const Example& example) const;
  Status Add(const Example& example, float logit, bool held_out);
  Status Finish();

 private:
  std::unique_ptr<Output> output_;
  uint64_t interval_;
  std::string text_ = "id,label,prediction,held_out\n";
};

}  // namespace sparsekv
