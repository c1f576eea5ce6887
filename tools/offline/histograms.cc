#include "tools/offline/histograms.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/bytes.h"
#include "base/sizes.h"

namespace sparsekv {
namespace {

using Report = nlohmann::ordered_json;

constexpr double kBins = 8;
constexpr uint64_t kBarWidth = 30;
constexpr uint64_t kSampledBytes = 256 * kMiB;

// Each bin counts the values in [from, to). The last bin also includes its `to`.
Report Histogram(std::vector<double> values, bool whole_numbers) {
  Report bins = Report::array();
  std::erase_if(values, [](double value) { return !std::isfinite(value); });
  if (values.empty()) return bins;
  const auto [low, high] = std::ranges::minmax(values);
  const double width = whole_numbers ? std::ceil((high - low + 1) / kBins) : (high - low) / kBins;
  std::vector<uint64_t> counts(
      width == 0 ? 1 : static_cast<size_t>(std::min(kBins, 1 + (high - low) / width)));
  for (const double value : values)
    ++counts[width == 0 ? 0
                        : std::min(counts.size() - 1, static_cast<size_t>((value - low) / width))];
  for (double from = low; const uint64_t count : counts) {
    bins.push_back({{"from", from}, {"to", std::min(from + width, high)}, {"rows", count}});
    from += width;
  }
  return bins;
}

}  // namespace

Status AddHistograms(Store& store, const std::string& name, const VariableSpec& spec,
                     Report& report) {
  std::vector<std::string> columns{std::string(kWeights)};
  if (spec.expiry || spec.accessor) columns.emplace_back(kAge);
  const uint64_t wanted = std::min(kSampledRows, kSampledBytes / sizeof(float) / spec.dim);
  std::vector<double> norms;
  std::vector<double> ages;
  for (ScanCursor cursor; !cursor.done && norms.size() < wanted;) {
    ASSIGN_OR_RETURN(const ScanBatch batch, store.Scan(name, columns, cursor));
    const std::span<const float> weights = SpanOf<float>(Bytes(batch.columns[0]));
    for (size_t row = 0; row < batch.keys.size() && norms.size() < wanted; ++row) {
      const size_t dim = weights.size() / batch.keys.size();
      double squares = 0;
      for (const double weight : weights.subspan(row * dim, dim)) squares += weight * weight;
      norms.push_back(std::sqrt(squares));
      if (columns.size() > 1)
        ages.push_back(static_cast<double>(LoadUnaligned<int64_t>(&batch.columns[1][row * 8])));
    }
  }
  if (norms.size() != report["rows"]) report["rows_sampled"] = norms.size();
  report["norms"] = Histogram(std::move(norms), false);
  if (columns.size() > 1) report["ages"] = Histogram(std::move(ages), true);
  return OkStatus();
}

void PrintHistogram(const Report& bins) {
  uint64_t most = 1;
  for (const Report& bin : bins) most = std::max(most, bin["rows"].get<uint64_t>());
  for (const Report& bin : bins) {
    fmt::print("    from {:<10.4g} {:<{}} {}\n", bin["from"].get<double>(),
               std::string(DivideRoundingUp(kBarWidth * bin["rows"].get<uint64_t>(), most), '#'),
               kBarWidth, FormatCount(bin["rows"]));
  }
}

}  // namespace sparsekv
