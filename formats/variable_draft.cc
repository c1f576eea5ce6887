#include "formats/variable_draft.h"

#include "base/hash.h"
#include "engine/save/save_names.h"

namespace sparsekv {
namespace {

constexpr size_t kPartBytes = 8 * kMiB;
// For the rows that are in no part yet. With many servers, it makes the parts smaller.
constexpr size_t kBufferBytes = 32 * kMiB;
// Parts older than the last this many are dropped from the page cache. Only synced pages can be
// dropped, and by then most are.
constexpr size_t kCachedParts = 8;

}  // namespace

StatusOr<std::unique_ptr<VariableDraft>> VariableDraft::Begin(const SaveDirectory& directory,
                                                              std::string name,
                                                              SavedVariable variable,
                                                              uint32_t servers) {
  const uint64_t id = RandomId();
  auto result =
      std::make_unique<VariableDraft>(directory, std::move(name), std::move(variable), servers, id);
  ASSIGN_OR_RETURN(result->draft_, DraftSave::Begin(directory, id));
  return result;
}

VariableDraft::VariableDraft(SaveDirectory directory, std::string name, SavedVariable variable,
                             uint32_t servers, uint64_t id)
    : directory_(std::move(directory)),
      name_(std::move(name)),
      saved_(std::move(variable)),
      accessor_(saved_.spec, saved_.stored_seed),
      parts_(directory_.files(), directory_.path(), PartPrefix(id, 0)),
      routes_(PartitionRange(), servers),
      part_bytes_(std::min(kPartBytes, kBufferBytes / servers)) {
  saved_.layers = {{id}};
  const size_t record_bytes = sizeof(Row) + accessor_.layout().payload_bytes;
  for (uint32_t i = 0; i < servers; ++i)
    unwritten_.emplace_back(record_bytes).Reserve(part_bytes_ / record_bytes + 1);
}

Status VariableDraft::Add(const WriteOp& assign, bool waiting) {
  if (waiting && MinCountOf(saved_.spec) == nullptr)
    return InvalidArgument("only a variable with MinCount has keys that wait");
  std::vector<ColumnPlace> places;
  for (const ColumnIn& column : assign.columns) {
    ASSIGN_OR_RETURN(places.emplace_back(), FindColumn(accessor_.columns(), column.name));
  }
  std::vector<ColumnValue> values(places.size());
  for (size_t i = 0; i < assign.keys.size(); ++i) {
    for (size_t j = 0; j < places.size(); ++j)
      values[j] = {places[j].index, &assign.columns[j].bytes[i * places[j].bytes]};
    Records& records = unwritten_[routes_.OwnerOf(HashKey(assign.keys[i]))];
    records.Resize(records.size() + 1);
    Row& row = records[records.size() - 1] = {.key = assign.keys[i]};
    const RowKind assigned =
        accessor_.Assign({saved_.counters}, row.key, values, RowKind::kAbsent, row.payload());
    row.flags = static_cast<uint8_t>(waiting ? RowKind::kWaiting : assigned);
    if (records.bytes() >= part_bytes_) RETURN_IF_ERROR(WriteParts(records));
  }
  (waiting ? saved_.waiting_keys : saved_.rows) += assign.keys.size();
  return OkStatus();
}

Status VariableDraft::WriteParts(Records& records) {
  RETURN_IF_ERROR(parts_.Write(accessor_.layout(), records, saved_.layers[0]));
  records.Resize(0);
  const std::vector<Part>& parts = saved_.layers[0].parts;
  for (; dropped_ + kCachedParts < parts.size(); ++dropped_)
    DropFromPageCache(directory_.path() / parts[dropped_].file.name);
  return OkStatus();
}

Status VariableDraft::Commit() {
  for (Records& records : unwritten_) RETURN_IF_ERROR(WriteParts(records));
  RETURN_IF_ERROR(parts_.Finish());
  return draft_->Commit({.variables = {{name_, saved_}}});
}

}  // namespace sparsekv
