#include "engine/request/row_sums.h"

#include <cmath>

#include "accessor/vectors.h"

namespace sparsekv {
namespace {

bool HasClicks(const WriteOp& push) {
  return FindGiven(push, kShow) != nullptr || FindGiven(push, kClick) != nullptr;
}

// Returns a function that gives the tally `name` of the key at a position in the push. It gives the
// default if the push lacks that column.
auto TallyReader(const WriteOp& push, std::string_view name) {
  const ColumnIn* given = FindGiven(push, name);
  if (given == nullptr && name == kShow) given = FindGiven(push, kCount);
  return [given, fallback = name == kClick ? 0.0 : 1.0](size_t position) {
    return given == nullptr ? fallback
                            : LoadUnaligned<double>(&given->bytes[position * sizeof(double)]);
  };
}

bool IsValidTally(double tally) { return tally >= 0 && tally <= kMaxTally; }

}  // namespace

const ColumnIn* FindGiven(const WriteOp& op, std::string_view name) {
  const auto column = std::ranges::find(op.columns, name, &ColumnIn::name);
  return column == op.columns.end() ? nullptr : &*column;
}

std::span<const float> SumRows(const KeyBatch& batch, std::span<const float> rows, size_t dim,
                               const std::byte** sums, Buffer<float>& storage) {
  const Entries entries = batch.entries();
  const auto first_row = [&](size_t entry) { return rows.data() + entries[entry].position * dim; };
  for (size_t i = 0; i < entries.size(); ++i)
    sums[i] = reinterpret_cast<const std::byte*>(first_row(i));
  if (batch.repeats().empty()) return {};

  storage = Buffer<float>(std::min(batch.repeats().size(), entries.size()) * dim);
  float* unused = storage.data();
  for (const Repeat& repeat : batch.repeats()) {
    const auto* sum = reinterpret_cast<const float*>(sums[repeat.entry]);
    // On a key's first repeat, copy its first row to `storage`, where it can be added to.
    if (sum == first_row(repeat.entry)) {
      sum = std::exchange(unused, std::copy_n(sum, dim, unused));
      sums[repeat.entry] = reinterpret_cast<const std::byte*>(sum);
    }
    AddTo(storage.data() + (sum - storage.data()), rows.data() + repeat.position * dim, dim);
  }
  return {storage.data(), unused};
}

std::vector<double> SumTally(const KeyBatch& batch, const WriteOp& push, std::string_view name) {
  const auto tally_at = TallyReader(push, name);
  const Entries entries = batch.entries();
  std::vector<double> sums(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) sums[i] = tally_at(entries[i].position);
  for (const Repeat& repeat : batch.repeats()) {
    double& sum = sums[repeat.entry];
    const double tally = tally_at(repeat.position);
    // The push may not be validated yet. NaN keeps an invalid tally from hiding in a valid sum.
    sum = IsValidTally(sum) && IsValidTally(tally) ? std::min(sum + tally, kMaxTally) : NAN;
  }
  return sums;
}

Gradients Gradients::Sum(const WriteOp& push) {
  if (push.keys.empty()) return {};
  static const Routes one_owner({0, kPartitions}, 1);
  KeyBatch batch = *KeyBatch::Group(push.keys, one_owner);
  batch.MergeRepeats();
  const Entries entries = batch.entries();
  const std::span<const float> given = SpanOf<float>(push.columns[0].bytes);
  const size_t dim = given.size() / push.keys.size();
  const Buffer<const std::byte*> sums(entries.size());
  Buffer<float> storage;
  SumRows(batch, given, dim, sums.data(), storage);

  Gradients summed{.counts = SumTally(batch, push, kCount)};
  summed.keys.reserve(entries.size());
  summed.rows.reserve(entries.size() * dim);
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto* sum = reinterpret_cast<const float*>(sums[i]);
    summed.keys.push_back(entries[i].key);
    summed.rows.insert(summed.rows.end(), sum, sum + dim);
  }
  if (HasClicks(push)) {
    summed.shows = SumTally(batch, push, kShow);
    summed.clicks = SumTally(batch, push, kClick);
  }
  return summed;
}

void Gradients::Append(const WriteOp& push) {
  const auto append_tally = [&](std::string_view name, std::vector<double>& tallies) {
    const auto tally_at = TallyReader(push, name);
    for (size_t i = 0; i < push.keys.size(); ++i) tallies.push_back(tally_at(i));
  };
  if (HasClicks(push) || !shows.empty()) {
    if (shows.empty()) {
      // The earlier pushes carried no shows or clicks, so give their keys the defaults.
      shows = counts;
      clicks.resize(counts.size());
    }
    append_tally(kShow, shows);
    append_tally(kClick, clicks);
  }
  append_tally(kCount, counts);
  keys.insert(keys.end(), push.keys.begin(), push.keys.end());
  const std::span<const float> given = SpanOf<float>(push.columns[0].bytes);
  rows.insert(rows.end(), given.begin(), given.end());
}

WriteOp Gradients::AsPush() const {
  WriteOp push{WriteKind::kPush, {}, keys, {{kWeights, std::as_bytes(std::span(rows))}}};
  if (std::ranges::any_of(counts, [](double count) { return count != 1; }))
    push.columns.push_back({kCount, std::as_bytes(std::span(counts))});
  if (!shows.empty()) {
    push.columns.push_back({kShow, std::as_bytes(std::span(shows))});
    push.columns.push_back({kClick, std::as_bytes(std::span(clicks))});
  }
  return push;
}

void GradientSums::Add(const WriteOp& push) {
  if (size() == 0) {
    held_ = Gradients::Sum(push);
    summed_keys_ = size();
    return;
  }
  held_.Append(push);
  if (size() >= 4 * summed_keys_) SumNow();
}

void GradientSums::SumNow() {
  if (size() != summed_keys_) held_ = Gradients::Sum(held_.AsPush());
  summed_keys_ = size();
}

Gradients GradientSums::Release() && {
  SumNow();
  return std::move(held_);
}

}  // namespace sparsekv
