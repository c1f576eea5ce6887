#include "engine/save/variable_snapshot.h"

namespace sparsekv {
namespace {

// A snapshot blocks others only while it writes the rows in memory, which takes far less than this.
constexpr std::chrono::hours kLongestBeginWait{1};
// An export widens short rows, so a chunk is converted in slices whose output is no larger than the
// chunk. This lower limit on a slice's size keeps the parts from being tiny.
constexpr size_t kLeastExportBytes = 256 * kKiB;

// Repeats `attempt`, which waits for the time that it is given, until it succeeds.
Status KeepTrying(VariableSnapshot::Progress progress,
                  absl::FunctionRef<bool(std::chrono::milliseconds)> attempt) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestBeginWait;
  while (std::chrono::steady_clock::now() < deadline) {
    RETURN_IF_ERROR(progress(0));
    if (attempt(std::chrono::seconds(1))) return OkStatus();
  }
  return Aborted("waited an hour for another save or for the disk");
}

}  // namespace

StatusOr<VariableSnapshot> VariableSnapshot::Begin(Tiers& tiers, Snapshot::Use use,
                                                   Progress progress) {
  std::unique_ptr<Snapshot> snapshot;
  RETURN_IF_ERROR(KeepTrying(progress, [&](std::chrono::milliseconds patience) {
    snapshot = Snapshot::Begin(tiers, use, patience);
    return snapshot != nullptr;
  }));
  return VariableSnapshot(std::move(snapshot), use);
}

Status VariableSnapshot::PauseEviction(Progress progress) {
  return KeepTrying(progress, [&](std::chrono::milliseconds patience) {
    return snapshot_->PauseEviction(patience);
  });
}

void VariableSnapshot::Add(VariablePtr variable, uint32_t since,
                           std::unique_ptr<ServingExport> serving) {
  snapshot_->Add(variable->table, since);
  const Accessor& accessor = serving ? serving->accessor() : variable->accessor;
  saved_.push_back({accessor.spec(), accessor.stored_seed(), variable->counters()});
  variables_.push_back(std::move(variable));
  exports_.push_back(std::move(serving));
}

Status VariableSnapshot::WriteRows(size_t source_index, const Records& rows, PartWriter& writer) {
  Layer& layer = saved_[source_index].layers[0];
  const ServingExport* serving = exports_[source_index].get();
  if (serving == nullptr)
    return writer.Write(variables_[source_index]->accessor.layout(), rows, layer);
  const size_t slice_rows = std::max(rows.bytes(), kLeastExportBytes) /
                            (sizeof(Row) + serving->accessor().layout().payload_bytes);
  std::vector<Key> left_out;
  for (size_t first = 0; first < rows.size(); first += slice_rows) {
    const Records served =
        serving->Convert(rows, first, std::min(first + slice_rows, rows.size()), left_out);
    saved_[source_index].rows += served.size();
    RETURN_IF_ERROR(writer.Write(serving->accessor().layout(), served, layer));
  }
  // An increment must erase the rows that now score too low, since earlier layers may have them.
  return sources()[source_index].since == 0 ? OkStatus() : writer.WriteErased(left_out, layer);
}

Status VariableSnapshot::Read(Snapshot::Sink sink) {
  RETURN_IF_ERROR(snapshot_->ReadDirtyRows(sink));
  if (use_ == Snapshot::Use::kSave) RETURN_IF_ERROR(snapshot_->ReadCleanRows(sink));
  for (size_t i = 0; i < variables_.size(); ++i)
    RETURN_IF_ERROR(InVariable(snapshot_->CheckCount(i), variables_[i]->name));
  return OkStatus();
}

StatusOr<std::vector<SavedVariable>> VariableSnapshot::Write(PartWriter& writer, uint64_t layer_id,
                                                             Progress progress) {
  for (SavedVariable& saved : saved_) saved.layers.push_back({.id = layer_id});
  const auto write = [&](size_t source_index, const Records& rows) -> Status {
    RETURN_IF_ERROR(WriteRows(source_index, rows, writer));
    return progress(rows.size());
  };
  RETURN_IF_ERROR(Read(write));
  for (size_t i = 0; i < saved_.size(); ++i) {
    const Snapshot::Source& source = sources()[i];
    const bool filtered = exports_[i] && exports_[i]->filters();
    if (!filtered || source.since != 0) saved_[i].rows = source.keys.rows;
    saved_[i].rows_exact = !filtered || source.since == 0;
    saved_[i].waiting_keys = exports_[i] ? 0 : source.keys.waiting;
    RETURN_IF_ERROR(writer.WriteErased(
        use_ == Snapshot::Use::kSave ? source.erased : source.tombstones, saved_[i].layers[0]));
  }
  RETURN_IF_ERROR(writer.Finish());
  return std::move(saved_);
}

}  // namespace sparsekv
