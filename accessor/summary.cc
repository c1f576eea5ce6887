// The Summary optimizer, which keeps a decaying sum: weights = decay * weights + gradient.
#include "accessor/rule.h"
#include "accessor/vectors.h"

namespace sparsekv {
namespace {

void SummaryKernel(const Coefficients& coefficients, size_t dim, std::span<const RowUpdate> rows) {
  for (const RowUpdate row : rows) {
    Combine(coefficients[0], row.weights, 1, row.gradient, {row.weights, dim});
    Saturate({row.weights, dim});
  }
}

}  // namespace

Rule MakeRule(const Summary& summary, RuleShape /*shape*/) {
  return {.kernel = SummaryKernel,
          .coefficients = [summary](uint64_t, double) { return CoefficientsOf(summary.decay); },
          .suits = Rule::Suits::kDense,
          .reads_weights = true};
}

}  // namespace sparsekv
