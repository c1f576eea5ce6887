#include "rpc/group/push_buffer.h"

#include "accessor/vectors.h"
#include "base/bytes.h"
#include "engine/request/requests.h"

namespace sparsekv {

namespace {

// A key, and at most three tallies.
constexpr size_t kBytesBesideRow = sizeof(Key) + 3 * sizeof(double);

}  // namespace

HeldPush HeldPush::Copy(const WriteOp& op) {
  HeldPush push{std::string(op.variable), op.lr};
  push.gradients.Append(op);
  return push;
}

WriteOp HeldPush::op() const {
  WriteOp push = gradients.AsPush();
  push.variable = variable;
  push.lr = lr;
  static const KeyNotes of_distinct_keys{.distinct = true};
  if (distinct) push.notes = &of_distinct_keys;
  return push;
}

size_t BytesOfPushes(std::span<const WriteOp> ops) {
  size_t bytes = 0;
  for (const WriteOp& op : ops)
    bytes += op.keys.size() * kBytesBesideRow + op.columns[0].bytes.size();
  return bytes;
}

std::vector<WriteOp> OpsOf(std::span<const HeldPush> pushes) {
  std::vector<WriteOp> ops;
  ops.reserve(pushes.size());
  for (const HeldPush& push : pushes) ops.push_back(push.op());
  return ops;
}

std::vector<HeldPush> Average(std::vector<std::vector<HeldPush>> trainers) {
  const auto count = static_cast<float>(trainers.size());
  std::vector<HeldPush> joined;
  std::map<std::pair<std::string, std::optional<double>>, size_t> places;
  for (std::vector<HeldPush>& pushes : trainers) {
    for (HeldPush& push : std::exchange(pushes, {})) {
      if (count != 1) Divide(push.gradients.rows, count);
      const auto [place, added] = places.try_emplace({push.variable, push.lr}, joined.size());
      if (added) {
        joined.push_back(std::move(push));
      } else {
        joined[place->second].gradients.Append(push.op());
        joined[place->second].distinct = false;
      }
    }
  }
  return joined;
}

Status PushBuffer::Add(std::span<const WriteOp> ops) {
  const auto fits = [&] { return bytes_ + BytesOfPushes(ops) <= kMaxRequestBytes; };
  // Keys that were added since the last sum may repeat, so summing them may make room.
  if (!fits()) {
    for (Series& series : series_) Change(series, [&] { series.sums.SumNow(); });
  }
  if (!fits() || series_.size() + ops.size() > kMaxOps)
    return ResourceExhausted("more pushes are waiting than one write can carry; end a step sooner");
  for (const WriteOp& op : ops) {
    const size_t row_bytes = op.keys.empty() ? 0 : op.columns[0].bytes.size() / op.keys.size();
    Latest& latest = latest_[std::string(op.variable)];
    Series* series = latest.pushes++ == 0 || series_[latest.series].lr != op.lr
                         ? nullptr
                         : &series_[latest.series];
    // A push without keys has no row width, so it can share a series with pushes of any width.
    if (series != nullptr && series->row_bytes == 0) series->row_bytes = row_bytes;
    if (series == nullptr || (row_bytes != 0 && series->row_bytes != row_bytes)) {
      latest.series = series_.size();
      series = &series_.emplace_back(Series{std::string(op.variable), op.lr, row_bytes});
    }
    Change(*series, [&] { series->sums.Add(op); });
  }
  return OkStatus();
}

void PushBuffer::Change(Series& series, absl::FunctionRef<void()> change) {
  bytes_ -= series.sums.size() * (kBytesBesideRow + series.row_bytes);
  change();
  bytes_ += series.sums.size() * (kBytesBesideRow + series.row_bytes);
}

std::vector<HeldPush> PushBuffer::Take() {
  std::vector<HeldPush> pushes;
  for (Series& series : std::exchange(*this, {}).series_) {
    pushes.push_back({std::move(series.variable), series.lr, std::move(series.sums).Release(),
                      /*distinct=*/true});
  }
  return pushes;
}

size_t PushBuffer::PushesTo(std::string_view variable) const {
  const auto latest = latest_.find(variable);
  return latest == latest_.end() ? 0 : latest->second.pushes;
}

}  // namespace sparsekv
