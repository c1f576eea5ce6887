#include "engine/save/serving_export.h"

namespace sparsekv {

ServingExport::ServingExport(const Variable& variable, std::optional<double> min_score,
                             std::optional<DType> dtype)
    : source_(variable.accessor),
      clock_(variable.clock),
      min_score_(source_.spec().accessor ? min_score : std::nullopt),
      served_(ServingSpec(source_.spec(), dtype), source_.stored_seed()),
      converter_(source_.spec(), served_, RowConverter::Keep::kWeightsOnly, clock_) {}

std::string ServingExport::Settings() const {
  return std::string(NameOf(served_.spec().dtype)) +
         (min_score_ ? fmt::format(" with score {} at {}", *min_score_, clock_) : "");
}

Records ServingExport::Convert(const Records& rows, size_t begin, size_t end,
                               std::vector<Key>& left_out) const {
  Records served(sizeof(Row) + served_.layout().payload_bytes);
  Records whole(sizeof(Row) + source_.layout().payload_bytes);
  whole.Resize(1);
  for (size_t i = begin; i < end; ++i) {
    const Row* row = &rows[i];
    if (!row->visible()) continue;
    if (min_score_ && source_.Score(clock_, row->payload()) < *min_score_) {
      left_out.push_back(Key{row->key});
      continue;
    }
    // Widen a short record to full size, which the converter expects.
    if (rows.record_bytes() != whole.record_bytes()) {
      CopyRecord(whole[0], whole.record_bytes(), row, rows.record_bytes());
      row = &whole[0];
    }
    served.Resize(served.size() + 1);
    Row& out = served[served.size() - 1];
    out = {.key = row->key, .epoch = 0, .pins = 0, .heat = 0, .flags = 0};
    converter_.Convert(row->row_kind(), row->payload(), out.payload());
  }
  return served;
}

}  // namespace sparsekv
