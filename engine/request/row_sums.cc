#include "engine/request/row_sums.h"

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

// Calls `visit` with the name and the array of each tally that `gradients` needs in order to take
// in the push. If it is the first push with shows or clicks, the earlier keys get their defaults.
template <typename Visit>
void ForEachTally(Gradients& gradients, const WriteOp& push, const Visit& visit) {
  if (HasClicks(push) || !gradients.shows.empty()) {
    if (gradients.shows.empty()) {
      gradients.shows = gradients.counts;
      gradients.clicks.resize(gradients.counts.size());
    }
    visit(kShow, gradients.shows);
    visit(kClick, gradients.clicks);
  }
  visit(kCount, gradients.counts);
}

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
  for (const Repeat& repeat : batch.repeats())
    AddTally(sums[repeat.entry], tally_at(repeat.position));
  return sums;
}

void Gradients::Append(const WriteOp& push) {
  ForEachTally(*this, push, [&](std::string_view name, std::vector<double>& tallies) {
    const auto tally_at = TallyReader(push, name);
    const size_t held = tallies.size();
    tallies.resize(held + push.keys.size());
    for (size_t i = 0; i < push.keys.size(); ++i) tallies[held + i] = tally_at(i);
  });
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
  if (4 * (waiting_.keys.size() + push.keys.size()) < sums_.keys.size())
    return waiting_.Append(push);
  SumNow();
  Merge(push);
}

void GradientSums::SumNow() {
  if (!waiting_.keys.empty()) Merge(std::exchange(waiting_, {}).AsPush());
}

Gradients GradientSums::Release() && {
  SumNow();
  return std::move(sums_);
}

void GradientSums::Merge(const WriteOp& push) {
  if (push.keys.empty()) return;
  if (sums_.keys.empty() && HasDistinctKeys(push)) return sums_.Append(push);
  // The held keys are distinct and go first, so entry i of the batch is row i of the sums.
  const size_t held = sums_.keys.size();
  sums_.keys.insert(sums_.keys.end(), push.keys.begin(), push.keys.end());
  static const Routes one_owner({0, kPartitions}, 1);
  KeyBatch batch = *KeyBatch::Group(sums_.keys, one_owner);
  batch.MergeRepeats();
  const Entries new_keys = batch.entries().subspan(held);
  sums_.keys.resize(held);

  const std::span<const float> given = SpanOf<float>(push.columns[0].bytes);
  const size_t dim = given.size() / push.keys.size();
  const auto row_at = [&](size_t position) { return given.data() + (position - held) * dim; };
  if (held == 0) sums_.rows.reserve(new_keys.size() * dim);
  for (const Entry& entry : new_keys) {
    sums_.keys.push_back(entry.key);
    sums_.rows.insert(sums_.rows.end(), row_at(entry.position), row_at(entry.position) + dim);
  }
  for (const Repeat& repeat : batch.repeats())
    AddTo(sums_.rows.data() + repeat.entry * dim, row_at(repeat.position), dim);

  ForEachTally(sums_, push, [&](std::string_view name, std::vector<double>& tallies) {
    const auto tally_at = TallyReader(push, name);
    for (const Entry& entry : new_keys) tallies.push_back(tally_at(entry.position - held));
    for (const Repeat& repeat : batch.repeats())
      AddTally(tallies[repeat.entry], tally_at(repeat.position - held));
  });
}

}  // namespace sparsekv
